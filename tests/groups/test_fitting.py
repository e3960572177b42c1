"""Groups with every family, option, method and kind of data, against the proximal fixed point."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import spectre
from tests.data.test_streams import force_storage_mode
from tests.device.fixtures import device, to_device  # noqa: F401
from tests.families.oracle import SEPARABLE_FAMILIES, load_family_dataset
from tests.families.test_fitting import split_batches
from tests.groups.oracle import (
    ALL_FAMILIES,
    METHODS,
    assert_optimal,
    evaluate_fit,
    force_method,
    make_problem,
)
from tests.groups.write_reference import load_case
from tests.test_options import make_option_sets


def make_case(family, option_set, shape=(90, 12), ratio=0.0):
    """Return `X`, `y` and options. One feature is constant, and two of one group are equal."""
    options = make_option_sets(*shape).get(option_set, {}) | {"family": family}
    has_outputs = family == "gaussian" or (options.get("joint") and family in SEPARABLE_FAMILIES)
    X, y, labels = make_problem(family, *shape, 2 if has_outputs else None)
    first, second, third = np.flatnonzero(labels == 3)[:3]
    X[:, first], X[:, second] = 4.0, X[:, third]
    if "penalty_factor" in options:
        options["penalty_factor"] = options["penalty_factor"][labels]
    options |= {"feature_groups": labels, "within_group_ratio": ratio}
    return X.astype(np.float32).astype(float), y, options


@pytest.mark.parametrize("option_set", ["default", *make_option_sets(1, 5)])
@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_fits_are_optimal_for_each_option(family, option_set):
    for shape, convert, l1_ratio, ratio in (
        ((90, 12), np.asarray, 1, 0.0),
        ((90, 12), scipy.sparse.csr_array, 0.5, 0.4),
        ((40, 72), np.asfortranarray, 1, 0.4),
    ):
        X, y, options = make_case(family, option_set, shape, ratio)
        path = spectre.fit_path(convert(X), y, [1, 0.2, 0.1, 0.05], l1_ratio=l1_ratio, **options)
        fit = spectre.fit(convert(X), y, 0.1, l1_ratio=l1_ratio, **options)
        assert_optimal(fit, X, y, 1e-9, **options)
        assert_optimal(path[3], X, y, 1e-2, **options)
        assert -1e-11 <= path[2].objective - fit.objective <= path[2].gap + 1e-14


@pytest.mark.parametrize("method", METHODS[1:])
@pytest.mark.parametrize("option_set", ["default", "joint", "all"])
@pytest.mark.parametrize("family", ["gaussian", "binomial", "multinomial", "cox"])
def test_each_method_reaches_the_optimum(family, option_set, method):
    for convert, ratio in ((np.asarray, 0.0), (np.asarray, 0.5), (scipy.sparse.csc_array, 0.0)):
        X, y, options = make_case(family, option_set, (45, 300), ratio)
        if "penalty_factor" in options:  # Many unpenalized features would separate so few rows.
            labels = options["feature_groups"]
            options["penalty_factor"] = np.where(labels == 1, 0, 1 + labels % 3)
            options["weights"] += 1
        if convert is not np.asarray:
            X *= np.random.default_rng(0).random(X.shape) < 0.15
        alphas = spectre.fit_path(X, y, 1, l1_ratio=1, **options).alphas * np.geomspace(1, 0.1, 6)
        expected = spectre.fit(X, y, alphas[-1], l1_ratio=1, **options)
        with force_method(method):
            path = spectre.fit_path(convert(X), y, alphas, l1_ratio=1, **options)
        assert_optimal(path[-1], X, y, 1e-2, **options)
        assert -1e-11 <= path[-1].objective - expected.objective <= path[-1].gap + 1e-14


@pytest.mark.parametrize("scale", [1.0, 1e-30, 1e30])
@pytest.mark.parametrize("tol", [1e-6, 1e-12])
def test_support_beyond_the_rows_is_certified_at_any_scale(scale, tol):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 2000)) + 2 * rng.normal(size=(60, 100)).repeat(20, axis=1)
    y, options = scale * (X[:, 0] + rng.normal(size=60)), {"feature_groups": np.arange(2000) // 20}
    path = spectre.fit_path(scale * X, y, 30, l1_ratio=1, tol=tol, **options)
    assert len(path[-1].support) > 500
    assert (path.gap <= tol * path.objective + 1e-13 * path.objective[0]).all()
    assert_optimal(path[-1], scale * X, y, 1e-3 * scale, **options)


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_fit_on_device_is_optimal(family, to_device):  # noqa: F811
    X, y, options = make_case(family, "all")
    assert_optimal(spectre.fit(to_device(X), to_device(y), 0.02, **options), X, y, **options)


@pytest.mark.parametrize("mode", ["rows", "moments", "out_of_core"])
@pytest.mark.parametrize("option_set", ["default", "all"])
@pytest.mark.parametrize("family", ALL_FAMILIES[:-1])
def test_fit_on_batches_is_optimal(family, option_set, mode, monkeypatch):
    force_storage_mode(monkeypatch, mode)
    X, y, options = make_case(family, option_set, ratio=0.2)
    batches = split_batches(X, y, options.get("weights"))
    fit = spectre.fit(batches, alpha=0.05, **options | {"weights": None})
    assert_optimal(fit, X, y, **options)


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_single_features_or_a_ratio_of_one_give_the_elastic_net(family):
    X, y, labels = make_problem(family)
    expected = spectre.fit(X, y, 0.05, family=family)
    for groups, ratio in ((np.arange(12), 0.3), (labels, 1), (labels, 1 - 1e-9)):
        fit = spectre.fit(
            X, y, 0.05, family=family, feature_groups=groups, within_group_ratio=ratio
        )
        assert_allclose(fit.coef, expected.coef, atol=1e-8)
        assert_array_equal(fit.support, expected.support)


def test_joint_penalty_is_the_group_lasso_on_stacked_outputs():
    X, y, _ = make_problem("gaussian", output_count=3)
    stacked = np.kron(np.eye(3), X), y.T.ravel()
    options = {"l1_ratio": 1, "intercept": False, "within_group_ratio": 0}
    fit = spectre.fit(*stacked, 0.5 / 3**1.5, feature_groups=np.arange(36) % 12, **options)
    expected = spectre.fit(X, y, 0.5, joint=True, **options)
    assert 0 < len(expected.support) < 12
    assert_allclose(fit.coef.reshape(3, 12), expected.coef, atol=1e-10)


def test_orthonormal_groups_are_shrunk_in_closed_form():
    X, y = np.eye(5) * 5**0.5, np.array([3.0, 4.0, 0.3, -0.4, -2.0]) * 5**0.5
    fit = spectre.fit(X, y, 2**-0.5, l1_ratio=1, intercept=False, feature_groups=list("aabbc"))
    assert_allclose(fit.coef, [2.4, 3.2, 0, 0, -2 + 2**-0.5])
    assert fit.selected_groups == ["a", "c"]


@pytest.mark.parametrize("ratio", [0.0, 0.6])
@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_default_grid_starts_where_the_first_group_enters(family, ratio):
    X, y, options = make_case(family, "all", ratio=ratio)
    is_penalized = options["penalty_factor"] > 0
    alpha = spectre.fit_path(X, y, 3, **options).alphas[0]
    assert not spectre.fit(X, y, alpha, **options).coef[..., is_penalized].any()
    assert spectre.fit(X, y, alpha * (1 - 1e-6), **options).coef[..., is_penalized].any()


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_order_of_features_does_not_change_the_fit(family):
    X, y, options = make_case(family, "standardize")
    order = np.argsort(options["feature_groups"])
    expected = spectre.fit(X, y, 0.05, **options).coef[..., order]
    options["feature_groups"] = options["feature_groups"][order]
    assert_allclose(spectre.fit(X[:, order], y, 0.05, **options).coef, expected, atol=1e-8)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_relax_and_warm_start_keep_the_selected_groups(family):
    X, y, labels = make_problem(family)
    options = {"family": family, "feature_groups": labels, "l1_ratio": 1}
    alpha = 0.8 * spectre.fit_path(X, y, 1, **options).alphas[0]
    fit = spectre.fit(X, y, alpha, **options)
    assert 0 < len(fit.support) < 12
    refit = spectre.fit(X[:, fit.support], y, 0, family=family)
    assert_allclose(spectre.fit(X, y, alpha, relax=1, **options).coef[fit.support], refit.coef)
    start = spectre.fit(X, y, 0.01, family=family, l1_ratio=1)
    assert_allclose(spectre.fit(X, y, alpha, start=start, **options).coef, fit.coef, atol=1e-9)
    path = spectre.fit_path(X, y, max_features=7, **options)
    assert 0 < len(path[-1].support) <= 7


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("birthwt", "gaussian"),
        ("birthwt", "binomial"),
        ("bardet", "gaussian"),
        ("bikeshare", "poisson"),
        ("flchain", "cox"),
    ],
)
def test_default_path_on_raw_data_selects_whole_groups(name, family):
    load_family_dataset(name)
    X, y, labels = load_case(name, family)
    X, y, options = X[::-1][:2000], y[::-1][:2000], {"family": family, "feature_groups": labels}
    path, is_varying = spectre.fit_path(X, y, l1_ratio=1, **options), X.std(axis=0) > 0
    for fit in path:
        assert_array_equal(fit.coef != 0, np.isin(labels, fit.selected_groups) & is_varying)
    for fit in (path[30], path[-1]):
        best = spectre.fit(X, y, fit.alpha, l1_ratio=1, tol=0, **options)
        assert_optimal(best, X, y, 1e-7, **options)
        assert evaluate_fit(fit, X, y, **options)[0] - best.objective <= fit.gap + 1e-13


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_group_of_many_sparse_indicators_needs_no_square_matrix(family):
    rng, size = np.random.default_rng(0), 20_000
    codes = rng.integers(size, size=2 * size)
    X = scipy.sparse.eye_array(size, format="csr")[codes]
    y = rng.poisson(np.exp(rng.normal(size=size))[codes])
    options = {"family": family, "feature_groups": np.zeros(size, int), "l1_ratio": 1}
    alpha = 0.3 * spectre.fit_path(X, y, 1, **options).alphas[0]
    tracemalloc.start()
    fit = spectre.fit(X, y, alpha, **options)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert fit.converged
    assert peak_bytes < size * size
    gradient = X.T @ (y - fit.predict(X)) / len(y)
    expected = alpha * size**0.5 * fit.coef / np.linalg.norm(fit.coef)
    assert np.linalg.norm(gradient - expected) <= 1e-2 * np.linalg.norm(expected)
