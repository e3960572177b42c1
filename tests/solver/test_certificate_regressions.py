"""Ill-conditioned inputs that risk an invalid certificate, divergence or non-termination."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import spectre
from tests.oracle import compute_reference_gap, require_data_file


def generate_timestamp_data():
    rng = np.random.default_rng(0)
    one_hot, covariate = np.eye(4)[rng.integers(4, size=500)], rng.normal(size=500)
    start_time = 1.7e18 + rng.integers(3e7, size=500) * 2.0**30
    duration = rng.integers(3e6, size=500) * 2.0**30
    y = one_hot @ [1, 2, 3, 4] + covariate + duration / 1e15 + 0.1 * rng.normal(size=500)
    return np.c_[one_hot, start_time, start_time + duration, duration, covariate], y


@pytest.mark.parametrize("relax", [0, 1])
@pytest.mark.parametrize("alpha", [0.01, 0])
@pytest.mark.parametrize(
    "convert_data",
    [
        lambda X, y: (X, y),
        lambda X, y: (scipy.sparse.csr_array(X), y),
        lambda X, y: (spectre.Moments().update(X, y), None),
    ],
)
def test_dependent_timestamps_match_the_fit_on_independent_features(convert_data, alpha, relax):
    X, y = generate_timestamp_data()
    fit = spectre.fit(*convert_data(X, y), alpha, penalty_factor=[0] * 7 + [1], relax=relax)
    X_independent = X[:, [1, 2, 3, 4, 6, 7]] / [1, 1, 1, 1e16, 1e15, 1]
    expected = spectre.fit(X_independent, y, alpha, penalty_factor=[0] * 5 + [1], relax=relax)
    assert fit.converged
    assert fit.objective == pytest.approx(expected.objective, rel=1e-9)
    assert_allclose(fit.predict(X), expected.predict(X_independent), atol=1e-8)
    if not relax:  # The minimum-norm solution is orthogonal to both null-space vectors.
        assert fit.coef[:4].sum() == pytest.approx(0, abs=1e-9)
        assert fit.coef[4] - fit.coef[5] + fit.coef[6] == pytest.approx(0, abs=1e-24)


@pytest.mark.parametrize("seed", range(6))
def test_wide_ridge_with_unequal_scales_is_certified(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(40, 1)) + 0.1 * rng.normal(size=(40, 80))
    y = X @ rng.normal(size=(80, 3)) + rng.normal(size=(40, 3))
    X *= 10 ** rng.uniform(-3, 5, 80)
    fit = spectre.fit(X, y, 1e-10, l1_ratio=0, joint=True)
    assert fit.converged
    assert fit.score(X, y) == pytest.approx(1, abs=1e-9)


def test_joint_path_on_nearly_dependent_features_is_certified():
    with np.load(require_data_file("../faults/joint_stall.npz")) as data:
        X, y, penalty_factor = data["X"], data["y"], data["penalty_factor"]
    options = {"intercept": False, "joint": True, "penalty_factor": penalty_factor}
    for fit in spectre.fit_path(X, y, [1e-3, 1e-4], l1_ratio=1, **options):
        objective, _, null_objective = compute_reference_gap(
            X, y, fit.coef, 0, fit.alpha, 1, **options, compute_gap=False
        )
        assert fit.converged
        assert fit.objective == pytest.approx(objective.item(), rel=1e-8)
        assert objective < null_objective


def test_gap_covers_round_off_in_the_intercept():
    rng = np.random.default_rng(0)
    X = 1.7e18 + 256.0 * rng.integers(40, size=(50, 1))
    y = (X[:, 0] - 1.7e18) / 1000 + 1e-3 * rng.normal(size=50)
    with pytest.warns(spectre.ConvergenceWarning):
        fit = spectre.fit(X, y, 1e-6)
    objective, _, _ = compute_reference_gap(
        X, y, fit.coef, fit.intercept, 1e-6, 0.5, compute_gap=False
    )
    assert 1e-5 < objective - fit.objective <= fit.gap
