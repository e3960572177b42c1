import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import spectre
from tests.oracle import assert_path_optimal, compute_max_alpha, load_dataset, make_regression

SHAPES = [(80, 12), (30, 300)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("l1_ratio", [0, 0.01, 0.5, 1])
@pytest.mark.parametrize("output_count", [None, 2, 9])
@pytest.mark.parametrize("intercept", [True, False])
def test_fit_path_certifies_every_solution(shape, l1_ratio, output_count, intercept):
    X, y = make_regression(*shape, output_count)
    weights = np.arange(len(y)) % 3
    path = spectre.fit_path(X, y, 30, l1_ratio=l1_ratio, weights=weights, intercept=intercept)
    assert_path_optimal(path, X, y, weights, intercept)
    assert path.coef.shape == (30, *y.shape[1:], shape[1])
    assert_allclose(path.predict(X), [fit.predict(X) for fit in path], atol=1e-10)
    for name in ("coef", "intercept", "gap", "objective", "converged"):
        assert_allclose(getattr(path, name), [getattr(fit, name) for fit in path])


@pytest.mark.parametrize("dataset", ["riboflavin", "gasoline", "cookie"])
@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
def test_fit_path_is_optimal_on_real_data(dataset, l1_ratio):
    X, y = load_dataset(dataset)
    assert_path_optimal(spectre.fit_path(X, y, l1_ratio=l1_ratio), X, y)


@pytest.mark.parametrize("shape", [(700, 500), (400, 1500)])
@pytest.mark.parametrize("l1_ratio", [0.5, 1])
def test_fit_path_is_optimal_with_large_supports(shape, l1_ratio):
    X, y = make_regression(*shape)
    path = spectre.fit_path(X, y, np.geomspace(1, 1e-3, 60), l1_ratio=l1_ratio)
    assert len(path[-1].support) > 300
    assert_path_optimal([path[index] for index in range(3, 60, 4)], X, y)


@pytest.mark.parametrize("alphas", [[0.3], [1e-3], np.geomspace(1, 1e-3, 12), [1e-3, 1e-4]])
@pytest.mark.parametrize("collinearity", [0, 30])
def test_fit_path_with_many_outputs_matches_separate_fits(alphas, collinearity):
    X, y = make_regression(400, 150, output_count=40)
    X += collinearity * X[:, :1]
    y[:, 3], y[:, 4] = 7.0, 1e3 * y[:, 4]
    path = spectre.fit_path(X, y, alphas)
    assert_path_optimal(path, X, y)
    if len(alphas) == 1:
        assert_allclose(path.coef[0, 5], spectre.fit(X, y[:, 5], alphas[0]).coef, atol=1e-9)


@pytest.mark.parametrize(("shape", "min_alpha_ratio"), [((80, 12), 1e-3), ((30, 30), 1e-2)])
def test_default_grid_is_log_spaced_from_max_alpha(shape, min_alpha_ratio):
    X, y = make_regression(*shape)
    path = spectre.fit_path(X, y, l1_ratio=1)
    assert_allclose(path.alphas, compute_max_alpha(X, y) * np.geomspace(1, min_alpha_ratio, 100))
    assert not path.coef[0].any()
    assert path.coef[1].any()


def test_default_grid_continues_until_the_ridge_weight_is_small():
    X, y = make_regression()
    path = spectre.fit_path(X, 1e5 * y)
    assert path.alphas[0] == pytest.approx(compute_max_alpha(X, 1e5 * y, 0.5))
    assert path.alphas[-1] * 0.5 == pytest.approx(1e-3 * X.var(axis=0).max())


def test_default_ridge_grid_spans_from_near_zero_to_least_squares():
    X, y = make_regression()
    path = spectre.fit_path(X, y, l1_ratio=0)
    least_squares = spectre.fit(X, y, 0).coef
    assert np.linalg.norm(path.coef[0]) < 1e-3 * np.linalg.norm(least_squares)
    assert np.linalg.norm(path.coef[-1] - least_squares) < 0.02 * np.linalg.norm(least_squares)


def test_ridge_path_matches_the_closed_form():
    X, y = make_regression(40, 70)
    X[:, 5] = 0.1
    X_centered = X - X.mean(axis=0)
    gram, xy_products = X_centered.T @ X_centered / 40, X_centered.T @ y / 40
    expected = [np.linalg.solve(gram + alpha * np.eye(70), xy_products) for alpha in (3, 0.01)]
    path = spectre.fit_path(X, y, [3, 0.01], l1_ratio=0)
    assert_allclose(path.coef, expected, atol=1e-10)
    assert not path.coef[:, 5].any()


@pytest.mark.parametrize("shape", SHAPES)
def test_fit_path_preserves_the_order_of_alphas(shape):
    X, y = make_regression(*shape)
    alphas = [0.1, 1e3, 0, 1e-4, 0.1, 1]
    path = spectre.fit_path(X, y, alphas)
    assert path.alphas.tolist() == [fit.alpha for fit in path] == alphas
    expected = [spectre.fit(X, y, alpha).objective for alpha in alphas]
    assert_allclose(path.objective, expected, rtol=1e-6, atol=1e-20)
    assert path[-1].alpha == 1
    with pytest.raises(IndexError):
        path[6]


def test_default_grid_treats_integer_weights_as_repeated_rows():
    X, y = make_regression(30, 35)
    weights = np.arange(30) % 4
    repeated = spectre.fit_path(X.repeat(weights, 0), y.repeat(weights))
    weighted = spectre.fit_path(X, y, weights=weights)
    assert_allclose(weighted.alphas, repeated.alphas)
    assert_allclose(weighted.objective, repeated.objective, rtol=2e-6)


@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
def test_fit_path_is_zero_for_a_constant_target_or_constant_features(l1_ratio):
    X, y = make_regression()
    for features, target in [(X, np.full(60, 2.0)), (np.ones((60, 3)), y), (X[:1], y[:1])]:
        path = spectre.fit_path(features, target, l1_ratio=l1_ratio)
        assert len(path) == 100
        assert not path.coef.any()
        assert_allclose(path.intercept, target.mean())


def test_path_supports_tensors_batches_pickle_and_repr():
    X, y = make_regression()
    path = spectre.fit_path(X, y, 10)
    tensor_path = spectre.fit_path(torch.tensor(X), torch.tensor(y), 10)
    assert tensor_path.coef.dtype == tensor_path[3].coef.dtype == torch.float64
    assert_allclose(tensor_path.coef, path.coef)
    batches = [(X[:7], y[:7]), (X[7:], y[7:])]
    assert_allclose(spectre.fit_path(batches, alphas=10).coef, path.coef, atol=1e-9)
    assert_array_equal(pickle.loads(pickle.dumps(path)).coef, path.coef)
    assert "10 alphas" in repr(path)


@pytest.mark.parametrize("function", [spectre.fit_path, spectre.cross_validate])
@pytest.mark.parametrize(
    ("alphas", "error", "message"),
    [
        ([], ValueError, "alphas is empty"),
        (0, ValueError, "alphas must be a count of at least 1"),
        ([1, -1], ValueError, r"negative.*alphas\[1\]"),
        ([np.nan], ValueError, r"NaN at alphas\[0\]"),
        (0.5, TypeError, "alphas must be a count or a list"),
        (True, TypeError, "alphas must be a count or a list"),
    ],
)
def test_functions_reject_invalid_alphas(function, alphas, error, message):
    with pytest.raises(error, match=message):
        function(*make_regression(), alphas=alphas)
