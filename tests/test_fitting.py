import tracemalloc
from unittest.mock import Mock

import numpy as np
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Ridge
from torch.utils.data import DataLoader, TensorDataset

import spectre
from spectre.runtime import threads
from tests.oracle import (
    assert_optimal,
    compute_max_alpha,
    fit_sklearn_reference,
    load_dataset,
    make_regression,
    require_data_file,
)


def copy_read_only(X):
    X = X.copy()
    X.flags.writeable = False
    return X


CONVERTERS = {
    "row-major": np.ascontiguousarray,
    "column-major": np.asfortranarray,
    "float32 row-major": lambda X: X.astype(np.float32),
    "float32 column-major": lambda X: X.astype(np.float32, order="F"),
    "read-only": copy_read_only,
    "strided": lambda X: np.repeat(X, 2, axis=1)[:, ::2],
    "big-endian": lambda X: X.astype(">f8"),
    "integer": lambda X: (10 * X).astype(np.int64),
    "int8": lambda X: (3 * X).astype(np.int8),
    "boolean": lambda X: X > 0,
    "list": lambda X: X.tolist(),
    "tensor": torch.tensor,
}


@pytest.mark.parametrize("input_format", CONVERTERS)
@pytest.mark.parametrize("shape", [(61, 7), (31, 403)])
@pytest.mark.parametrize("l1_ratio", [0, 0.01, 0.5, 1])
def test_fit_is_optimal_for_every_input_format(input_format, shape, l1_ratio):
    for output_count, is_weighted, intercept in [
        (None, False, True),
        (3, True, True),
        (None, True, False),
        (20, False, False),
    ]:
        X, y = make_regression(*shape, output_count)
        X = CONVERTERS[input_format](X)
        weights = np.arange(len(y)) % 4 if is_weighted else None
        original_X, original_y = np.array(np.asarray(X)), y.copy()
        fit = spectre.fit(X, y, 0.1, l1_ratio=l1_ratio, weights=weights, intercept=intercept)
        assert_optimal(fit, X, y, weights, intercept, tol=1e-11)
        assert tuple(fit.coef.shape) == (*y.shape[1:], shape[1])
        assert intercept or not fit.intercept.any()
        assert_array_equal(X, original_X)
        assert_array_equal(y, original_y)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    "shape", [(9001, 301), (301, 9001), (1501, 1203), (60_001, 130), (6001, 1203)]
)
def test_fit_is_optimal_for_inputs_that_use_threads_and_blocks(shape, order):
    X, y = make_regression(*shape)
    fit = spectre.fit(np.asarray(X, order=order), y, 0.003)
    assert_optimal(fit, X, y, tol=1e-11)


@pytest.mark.parametrize("dataset", ["riboflavin", "gasoline", "cookie", "ames", "diamonds"])
@pytest.mark.parametrize("l1_ratio", [0, 0.1, 0.5, 1])
@pytest.mark.parametrize("alpha_ratio", [0.1, 1e-3, 1e-5])
def test_fit_is_optimal_on_unscaled_real_data(dataset, l1_ratio, alpha_ratio):
    X, y = load_dataset(dataset)
    alpha = alpha_ratio * compute_max_alpha(X, y, l1_ratio or 1)
    assert_optimal(spectre.fit(X, y, alpha, l1_ratio=l1_ratio), X, y)


def test_fit_matches_scikit_learn_including_exact_zeros():
    X, y = make_regression(80, 30, output_count=2)
    weights = np.random.default_rng(1).uniform(0, 2, 80)
    fit = spectre.fit(X, y, 0.2, weights=weights)
    expected = fit_sklearn_reference(X, y, 0.2, weights=weights)
    assert_allclose(fit.coef, expected.coef_, atol=1e-10)
    assert_allclose(fit.intercept, expected.intercept_, atol=1e-9)
    assert_array_equal(fit.coef == 0, expected.coef_ == 0)
    assert_array_equal(fit.support, np.flatnonzero(expected.coef_.any(axis=0)))
    assert_allclose(fit.predict(X), expected.predict(X), atol=1e-9)
    assert fit.score(X, y, weights) == pytest.approx(expected.score(X, y, weights))


def test_least_squares_matches_nist_values_on_longley():
    table = np.genfromtxt(require_data_file("longley.csv"), delimiter=",", skip_header=1)
    fit = spectre.fit(table[:, 1:], table[:, 0], alpha=0)
    expected_coef = [
        15.0618722713733,
        -0.0358191792925910,
        -2.02022980381683,
        -1.03322686717359,
        -0.0511041056535807,
        1829.15146461355,
    ]
    assert_allclose(fit.coef, expected_coef, rtol=1e-10)
    assert fit.intercept == pytest.approx(-3482258.63459582, rel=1e-10)


def test_fit_returns_tensors_for_tensor_input():
    X, y = make_regression()
    X = X.astype(np.float32).astype(float)
    expected = spectre.fit(X, y, 0.1)
    for dtype in (torch.float32, torch.float64):
        tensor = torch.tensor(X, dtype=dtype)
        fit = spectre.fit(tensor, torch.tensor(y), 0.1)
        assert fit.coef.dtype == fit.intercept.dtype == fit.predict(tensor).dtype == dtype
        assert_allclose(fit.coef, expected.coef, rtol=1e-6)
        assert_allclose(fit.predict(X), expected.predict(X), rtol=1e-12)
    assert spectre.fit(torch.tensor(X).bfloat16(), y, 0.1).coef.dtype == torch.float32


@pytest.mark.parametrize("shape", [(50, 6), (9000, 300), (40, 3000)])
@pytest.mark.parametrize(("alpha", "intercept"), [(0.05, True), (0.05, False), (0, True)])
def test_fit_on_a_loader_matches_fit_on_arrays(shape, alpha, intercept):
    X, y = make_regression(*shape, output_count=2)
    X += 100 * intercept
    weights = (np.arange(len(X)) > 20) * np.random.default_rng(0).uniform(size=len(X))
    loader = DataLoader(TensorDataset(*map(torch.tensor, (X, weights, y))), 17, drop_last=True)
    fit = spectre.fit(loader, alpha=alpha, intercept=intercept)
    expected = spectre.fit(X, y, alpha, weights=weights, intercept=intercept)
    assert fit.converged
    assert_allclose(fit.coef, expected.coef, atol=1e-9)
    assert_allclose(fit.intercept, expected.intercept, atol=1e-7)


def test_fit_accepts_a_loader_that_reuses_its_buffer():
    X, y = make_regression()

    def generate_batches():
        buffer = np.empty((10, 8))
        for start in range(0, 60, 10):
            buffer[:] = X[start : start + 10]
            yield buffer, y[start : start + 10]

    assert_optimal(spectre.fit(generate_batches(), alpha=0.1), X, y)


@pytest.mark.parametrize("function", [spectre.fit, spectre.fit_path])
def test_fit_on_arrays_sets_the_blas_limit_once(function, monkeypatch):
    get_libraries = Mock(wraps=threads.get_blas_libraries)
    monkeypatch.setattr(threads, "get_blas_libraries", get_libraries)
    function(*make_regression())
    assert get_libraries.call_count == 1


def measure_peak_memory(function):
    """Return the peak bytes allocated by `function`, after a first call that loads kernels."""
    function()
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(50_000, 300), (500, 30_000)])
def test_fit_and_predict_do_not_copy_x(dtype, order, shape):
    X, y = make_regression(*shape)
    X = X.astype(dtype, order=order)
    assert measure_peak_memory(lambda: spectre.fit(X, y, 0.5).predict(X)) < X.size * 4 / 3


@pytest.mark.parametrize(("alpha", "l1_ratio"), [(0.5, 1), (1, 0), (1, 1e-3), (0, 0.5)])
def test_fit_on_very_wide_data_allocates_no_gram_matrix(alpha, l1_ratio):
    X, y = make_regression(100, 200_000)
    fits = []
    peak_bytes = measure_peak_memory(
        lambda: fits.append(spectre.fit(X, y, alpha, l1_ratio=l1_ratio))
    )
    assert peak_bytes < X.nbytes / 2
    assert fits[0].converged


def test_fit_repr_shows_alpha_and_support_size():
    text = repr(spectre.fit(*make_regression(), alpha=0.5))
    assert "alpha=0.5" in text
    assert "of 8 features selected" in text


@pytest.mark.parametrize("shape", [(900, 400), (700, 3000), (20_000, 900)])
@pytest.mark.parametrize("alpha", [1e-4, 1])
def test_ridge_fit_matches_the_closed_form(shape, alpha):
    rng = np.random.default_rng(0)
    row_count, feature_count = shape
    is_dense = row_count == 900
    X = scipy.sparse.random_array(shape, density=1 if is_dense else 0.003, rng=rng).tocsr()
    y = rng.standard_normal(row_count)
    factor = np.where(np.arange(feature_count) % 7, 2.0, np.inf)
    fit = spectre.fit(X.toarray() if is_dense else X, y, alpha, l1_ratio=0, penalty_factor=factor)
    is_included = np.isfinite(factor)
    expected = Ridge(2 * alpha * row_count).fit(X[:, is_included].toarray(), y).coef_
    assert not fit.coef[~is_included].any()
    assert_allclose(fit.coef[is_included], expected, atol=1e-10 * abs(expected).max())
