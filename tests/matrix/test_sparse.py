"""Sparse input gives the same results as the equivalent dense input."""

import numpy as np
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_allclose, assert_array_equal

import spectre
from spectre.inputs.quadratic_models import build_row_model
from spectre.inputs.rows import ValidatedRows
from tests.oracle import assert_optimal, assert_path_optimal, load_dataset, make_sparse_regression
from tests.test_fitting import measure_peak_memory

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CS. tensor support is in beta")


def to_int64_indices(X):
    X = X.tocsc()
    X.indices, X.indptr = X.indices.astype(np.int64), X.indptr.astype(np.int64)
    return X


def to_read_only(X):
    X = X.tocsc()
    for array in (X.data, X.indices, X.indptr):
        array.flags.writeable = False
    return X


FORMAT_CONVERTERS = {
    **{
        name: lambda X, name=name: X.asformat(name)
        for name in ("csr", "csc", "coo", "lil", "dok", "bsr")
    },
    "matrix": scipy.sparse.csr_matrix,
    "int8": lambda X: X.astype(np.int8),
    "float32": lambda X: X.astype(np.float32),
    "64-bit indices": to_int64_indices,
    "read-only": to_read_only,
    "torch coo": lambda X: torch.tensor(X.toarray()).to_sparse(),
    "torch csr": lambda X: torch.tensor(X.toarray()).to_sparse_csr(),
    "torch csc": lambda X: torch.tensor(X.toarray()).to_sparse_csc(),
}


@pytest.mark.parametrize("format_name", FORMAT_CONVERTERS)
def test_fit_matches_dense_for_each_sparse_format(format_name):
    X, y = make_sparse_regression()
    expected, X_converted = spectre.fit(X.toarray(), y, 0.05), FORMAT_CONVERTERS[format_name](X)
    fit = spectre.fit(X_converted, y, 0.05)
    assert_allclose(fit.coef, expected.coef, atol=1e-10)
    assert_allclose(fit.predict(X_converted), expected.predict(X.toarray()), atol=1e-9)
    assert fit.score(X_converted, y) == pytest.approx(expected.score(X, y))


@pytest.mark.parametrize("container", [scipy.sparse.csc_array, scipy.sparse.csr_array])
def test_fit_does_not_modify_duplicate_or_unsorted_entries(container):
    rng = np.random.default_rng(0)
    original_arrays = rng.random(900), rng.integers(30, size=900), np.arange(0, 901, 30)
    X = container(tuple(array.copy() for array in original_arrays), (30, 30))
    y = rng.random(30)
    assert_optimal(spectre.fit(X, y, 0.01), X, y, tol=1e-11)
    for original, actual in zip(original_arrays, (X.data, X.indices, X.indptr), strict=True):
        assert_array_equal(actual, original)


@pytest.mark.parametrize("shape", [(400, 30), (200, 300), (30, 2000), (900, 1500)])
@pytest.mark.parametrize("l1_ratio", [0, 0.01, 0.5, 1])
def test_sparse_fit_is_optimal_with_weights_outputs_and_intercept(shape, l1_ratio):
    cases = [(None, False, True), (2, True, True), (None, True, False)]
    for outputs, is_weighted, intercept in cases:
        X, y = make_sparse_regression(*shape, output_count=outputs)
        weights = np.arange(len(y)) % 3 if is_weighted else None
        options = {"l1_ratio": l1_ratio, "weights": weights, "intercept": intercept}
        assert_optimal(spectre.fit(X, y, 0.02, **options), X, y, weights, intercept, tol=1e-10)
        path = spectre.fit_path(X, y, 20, **options)
        assert_path_optimal([path[index] for index in (0, 7, 13, 19)], X, y, weights, intercept)


@pytest.mark.parametrize("alpha", [0.05, 0])
@pytest.mark.parametrize("shape", [(200, 40), (60, 300)])
def test_fit_matches_dense_for_fully_stored_features_with_large_mean(alpha, shape):
    X, y = make_sparse_regression(*shape)
    X = X.toarray()
    X[:, 0], X[:, 1] = 0.1, 1e9 + y + np.arange(len(y)) % 3
    fit, expected = (spectre.fit(matrix, y, alpha) for matrix in (scipy.sparse.csr_array(X), X))
    assert fit.coef[0] == 0
    assert_allclose(fit.coef, expected.coef, atol=1e-6)


def test_fit_on_all_zero_matrix_returns_null_model():
    fit = spectre.fit(scipy.sparse.csr_array((5, 3)), np.arange(5), 0.1)
    assert (fit.intercept, fit.coef.any(), fit.converged) == (2, False, True)


def test_fit_on_sparse_batches_matches_full_matrix():
    X, y = make_sparse_regression()
    batches = [(X[start : start + 64], y[start : start + 64]) for start in range(0, 200, 64)]
    assert_allclose(spectre.fit(batches, alpha=0.05).coef, spectre.fit(X, y, 0.05).coef, atol=1e-10)


@pytest.mark.parametrize("l1_ratio", [0.5, 1])
def test_fit_path_is_optimal_on_movie_reviews(l1_ratio):
    X, y = load_dataset("movie_reviews")
    for fit in spectre.fit_path(X, y, l1_ratio=l1_ratio):
        coef, n_samples = fit.coef, len(y)
        l1_weight, l2_weight = fit.alpha * l1_ratio, fit.alpha * (1 - l1_ratio)
        residual = y - X @ coef - fit.intercept
        abs_gradient = abs(X.T @ residual / n_samples)
        loss = residual @ residual / (2 * n_samples)
        primal = loss + l1_weight * abs(coef).sum() + l2_weight * coef @ coef / 2
        dual_scale = 1 if l2_weight else min(1, l1_weight / abs_gradient.max())
        thresholded = np.maximum(abs_gradient - l1_weight, 0)
        conjugate = (thresholded**2).sum() / (2 * l2_weight) if l2_weight else 0
        dual = dual_scale * residual @ y / n_samples - dual_scale**2 * loss - conjugate
        assert abs(residual.mean()) < 1e-12
        assert primal - dual <= 1e-6 * primal


@pytest.mark.parametrize("l1_ratio", [0, 0.5])
@pytest.mark.parametrize("shape", [(20_000, 30_000), (30_000, 20_000)])
def test_cross_validate_does_not_densify_sparse_input(shape, l1_ratio):
    rng = np.random.default_rng(0)
    X = scipy.sparse.random_array(shape, density=2e-4, rng=rng, format="csr")
    y = X @ rng.standard_normal(shape[1])
    assert (
        measure_peak_memory(lambda: spectre.cross_validate(X, y, [1e-3, 1e-4], l1_ratio=l1_ratio))
        < 2e8
    )


@pytest.mark.parametrize("intercept", [True, False])
def test_row_gram_matches_centered_dense_product(intercept):
    X, y = make_sparse_regression(40, 300)
    rng = np.random.default_rng(0)
    weights = rng.integers(0, 3, 40) / 1.0
    features, feature_weights = rng.permutation(300)[:200], rng.random(200)
    X_dense = X.toarray()[:, features]
    X_centered = X_dense - intercept * np.average(X_dense, 0, weights)
    X_weighted = X_centered * np.sqrt(weights / weights.sum())[:, None]
    matrix = build_row_model(ValidatedRows.from_arrays(X, y, None), weights, intercept).matrix
    assert matrix.columns.count_entries(features) < 0.15 * 40 * 200  # It takes the sparse route.
    gram = matrix.compute_row_gram(features, np.sqrt(feature_weights))
    assert_allclose(gram, X_weighted * feature_weights @ X_weighted.T, atol=1e-13)


@pytest.mark.parametrize("nonempty_row_count", [200, 5000])
def test_gram_cost_estimate_accounts_for_uneven_row_density(nonempty_row_count):
    X = scipy.sparse.random_array(
        (nonempty_row_count, 1000), density=100 / nonempty_row_count, rng=0
    ).tocsc()
    X.resize(5000, 1000)
    nnz_per_row = np.bincount(X.indices)
    matrix = build_row_model(ValidatedRows.from_arrays(X, np.ones(5000), None), None, False).matrix
    assert matrix._pair_count == pytest.approx(nnz_per_row @ (nnz_per_row - 1) / 2, rel=0.1)
