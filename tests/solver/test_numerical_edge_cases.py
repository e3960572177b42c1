"""Numerical edge cases that are known to cause errors in elastic-net solvers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import spectre
from spectre.linalg import min_norm
from spectre.solver.quadratic import hybrid
from spectre.solver.quadratic.gram_set import GramSet
from tests.oracle import (
    assert_optimal,
    compute_max_alpha,
    compute_reference_gap,
    fit_sklearn_reference,
    make_regression,
)

SHAPES = [(60, 8), (30, 400)]


@pytest.mark.parametrize("scale", [1e-8, 1e8])
@pytest.mark.parametrize("shape", SHAPES)
def test_lasso_coef_scales_with_y_and_alpha(scale, shape):
    X, y = make_regression(*shape)
    original, scaled = (
        spectre.fit(X, y * factor, 0.1 * factor, l1_ratio=1) for factor in (1, scale)
    )
    assert original.coef.any()
    assert_allclose(scaled.coef / scale, original.coef, rtol=1e-9)


@pytest.mark.parametrize("l1_ratio", [0.5, 1])
def test_fit_matches_closed_form_for_nearly_collinear_features(l1_ratio):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((100, 1)) + 1e-3 * rng.standard_normal((100, 3))
    y = X @ [1.0, 2.0, 3.0] + 0.01 * rng.standard_normal(100)
    fit = spectre.fit(X, y, 1e-5, l1_ratio=l1_ratio)
    X_support = X[:, fit.support] - X[:, fit.support].mean(0)
    hessian = X_support.T @ X_support / 100 + 1e-5 * (1 - l1_ratio) * np.eye(X_support.shape[1])
    l1_subgradient = 1e-5 * l1_ratio * np.sign(fit.coef[fit.support])
    expected = np.linalg.solve(hessian, X_support.T @ y / 100 - l1_subgradient)
    assert_allclose(fit.coef[fit.support], expected, rtol=1e-7)
    assert_optimal(fit, X, y, tol=1e-9)


@pytest.mark.parametrize("shape", [*SHAPES, (600, 300)])
def test_duplicated_features_preserve_lasso_objective_and_share_elastic_net_coef(shape):
    X, y = make_regression(*shape)
    X_duplicated = np.hstack([X, X])
    lasso_fit = spectre.fit(X_duplicated, y, 0.01, l1_ratio=1)
    assert lasso_fit.objective == pytest.approx(
        spectre.fit(X, y, 0.01, l1_ratio=1).objective, rel=1e-12
    )
    for l1_ratio in (0, 0.5, 0.9999):
        original_coef, duplicate_coef = np.split(
            spectre.fit(X_duplicated, y, 0.01, l1_ratio=l1_ratio).coef, 2
        )
        assert_allclose(original_coef, duplicate_coef, atol=1e-7)


@pytest.mark.parametrize("shape", SHAPES)
def test_fit_matches_reference_for_float32_features_with_large_mean(shape):
    X, y = make_regression(*shape)
    X_shifted = (X + 1e4).astype(np.float32)
    assert_allclose(
        spectre.fit(X_shifted, y, 0.1).coef,
        fit_sklearn_reference(X_shifted, y, 0.1).coef_,
        atol=1e-8,
    )


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("alpha", "l1_ratio"), [(0.1, 0), (0.1, 0.5), (0.1, 1), (0, 0.5)])
def test_fit_is_exact_for_constant_data_single_row_and_single_feature(shape, alpha, l1_ratio):
    X, y = make_regression(*shape)
    X[:, 2] = 0.1
    weights = np.linspace(0.1, 1, len(y))
    options = {"alpha": alpha, "l1_ratio": l1_ratio}
    assert spectre.fit(X, y, weights=weights, **options).coef[2] == 0
    for X_degenerate, y_constant in [(X, np.full(len(y), 0.1)), (X[:1], [0.1])]:
        fit = spectre.fit(X_degenerate, y_constant, **options)
        assert not fit.coef.any()
        assert (fit.intercept, fit.gap, fit.converged) == (0.1, 0, True)
    single_feature_fit = spectre.fit(X[:, :1], y, **options)
    covariance = np.cov(X[:, 0], y, ddof=0)[0, 1]
    expected = (
        np.sign(covariance)
        * max(abs(covariance) - alpha * l1_ratio, 0)
        / (X[:, 0].var() + alpha * (1 - l1_ratio))
    )
    assert single_feature_fit.coef == pytest.approx([expected])


@pytest.mark.parametrize("shape", SHAPES)
def test_fit_with_large_alpha_returns_weighted_mean(shape):
    X, y = make_regression(*shape)
    weights = np.arange(len(y))
    fit = spectre.fit(X, y, 1e3, weights=weights)
    assert not fit.coef.any()
    assert fit.intercept == pytest.approx(np.average(y, weights=weights), rel=1e-14)
    assert not spectre.fit(X, y, compute_max_alpha(X, y), l1_ratio=1).coef.any()


def test_shifting_y_changes_only_intercept():
    X, y = make_regression()
    original, shifted = spectre.fit(X, y, 0.1), spectre.fit(X, y + 1e6, 0.1)
    assert_allclose(shifted.coef, original.coef, atol=1e-9)
    assert shifted.intercept - original.intercept == pytest.approx(1e6, abs=1e-7)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("alpha", [0.1, 0])
def test_fit_with_integer_weights_matches_repeated_rows(shape, alpha):
    X, y = make_regression(*shape)
    weights = np.arange(len(y)) % 4
    X[0] = 1e12  # A row with zero weight must not affect the fit, regardless of its values.
    repeated = spectre.fit(X.repeat(weights, 0), y.repeat(weights), alpha)
    weighted = spectre.fit(X, y, alpha, weights=weights)
    assert_allclose(weighted.coef, repeated.coef, atol=1e-10)
    assert weighted.intercept == pytest.approx(repeated.intercept)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("alpha", "l1_ratio"), [(0.01, 0), (0.01, 0.01), (0.01, 0.5), (0.01, 1), (0, 1)]
)
def test_fit_with_timestamp_feature_matches_rescaled_feature(shape, alpha, l1_ratio):
    X, y = make_regression(*shape)
    X_timestamps, X_rescaled = X.copy(), X.copy()
    X_timestamps[:, 0], X_rescaled[:, 0] = 1.7e12 + 1e10 * X[:, 0], 1e5 * X[:, 0]
    fit, expected = (
        spectre.fit(matrix, y, alpha, l1_ratio=l1_ratio) for matrix in (X_timestamps, X_rescaled)
    )
    assert fit.converged
    assert_allclose(fit.predict(X_timestamps), expected.predict(X_rescaled), atol=1e-5)


@pytest.mark.parametrize("shape", [(60, 8), (20, 50), (20, 19), (20, 20)])
@pytest.mark.parametrize("offset", [0, 1e9])
def test_least_squares_returns_minimum_norm_solution(shape, offset):
    X, y = make_regression(*shape)
    X = np.round(X * 1024) / 1024  # Makes `X + offset` exact in float64.
    X[:, 1] = 4 * X[:, 0]
    expected = np.linalg.lstsq(X - X.mean(0), y - y.mean(), rcond=1e-12)[0]
    fit = spectre.fit(X + offset, y, 0)
    assert fit.converged
    assert_allclose(fit.coef, expected, atol=1e-9)


def test_least_squares_is_accurate_when_gram_matrix_is_numerically_singular():
    points = np.linspace(0, 1, 200)
    X, y = points[:, None] ** np.arange(1, 14), np.sin(20 * points)
    expected_predictions = np.polynomial.Legendre.fit(points, y, 13)(points)
    assert spectre.fit(X, y, 0).objective == pytest.approx(
        np.mean((y - expected_predictions) ** 2) / 2, rel=1e-6
    )


def test_objective_is_accurate_when_large_coefficients_cancel():
    X, y = make_regression(200, 3)
    X[:, 1] = X[:, 0] + 1e-5 * y
    assert_optimal(spectre.fit(X, y, 1e-6, l1_ratio=1), X, y)


def test_objective_is_accurate_when_residual_is_near_zero():
    X, _ = make_regression()
    y = X @ np.arange(8.0)
    fit = spectre.fit(X, y, 1e-9, l1_ratio=1)
    assert_optimal(fit, X, y)


@pytest.mark.parametrize("l1_ratio", [0.5, 1])
def test_stalled_fit_is_refined_or_warns_with_valid_gap(monkeypatch, l1_ratio):
    X, y = make_regression()
    optimal_fit = spectre.fit(X, y, 0.1, l1_ratio=l1_ratio)

    def advance_without_converging(state, gram, is_float64, arrays, alphas, tol, out):
        out[:] = 0.9 * optimal_fit.coef
        return len(alphas)

    monkeypatch.setattr(hybrid, "solve_alphas", advance_without_converging)
    assert_allclose(spectre.fit(X, y, 0.1, l1_ratio=l1_ratio).coef, optimal_fit.coef, atol=1e-9)
    monkeypatch.setattr("spectre.solver.quadratic.refinement._MAX_SYSTEM_SIZE", 0)
    with pytest.warns(spectre.ConvergenceWarning, match="gap of"):
        fit = spectre.fit(X, y, 0.1, l1_ratio=l1_ratio)
    assert not fit.converged
    assert fit.objective == pytest.approx(
        compute_reference_gap(X, y, fit.coef, fit.intercept, 0.1, l1_ratio)[0][0]
    )
    assert fit.gap >= fit.objective - optimal_fit.objective > 0


def test_fit_is_deterministic():
    X, y = make_regression(1500, 1000)
    assert_array_equal(spectre.fit(X, y, 0.003).coef, spectre.fit(X, y, 0.003).coef)


def test_working_set_stays_small_with_tied_features(monkeypatch):
    rng, working_set_sizes, original_add = np.random.default_rng(0), [], GramSet.add_features
    X = (rng.random((16, 20_000)) < 0.3) * 1.0
    y = X[:, :30] @ rng.standard_normal(30)

    def add_and_record_size(working_set, features):
        original_add(working_set, features)
        working_set_sizes.append(len(working_set.feature_indices))

    monkeypatch.setattr(GramSet, "add_features", add_and_record_size)
    assert_optimal(spectre.fit(X, y, compute_max_alpha(X, y, 1) / 15, l1_ratio=1), X, y)
    assert max(working_set_sizes) < 700


@pytest.mark.parametrize(("noise", "qr_count"), [(0.0, 0), (1e-9, 1)])
def test_full_one_hot_matrix_needs_qr_only_if_nearly_dependent(noise, qr_count, monkeypatch):
    rng = np.random.default_rng(0)
    X = np.hstack([np.eye(count)[rng.integers(count, size=900)] for count in (70, 40, 10)])
    X[:, 0] += noise * rng.normal(size=900)
    y, calls = X @ rng.normal(size=120) + rng.normal(size=900), []
    factor = min_norm.compute_qr_factor
    monkeypatch.setattr(
        min_norm, "compute_qr_factor", lambda *args: calls.append(0) or factor(*args)
    )
    fit = spectre.fit(X, y, 0)
    expected = np.linalg.lstsq(X - X.mean(axis=0), y - y.mean(), rcond=1e-13)[0]
    assert len(calls) == qr_count
    assert np.abs(fit.coef - expected).max() < (1e-4 if noise else 1e-11) * np.abs(expected).max()
