"""Newton steps in the dual, on problems with far more features than rows."""

import numpy as np
import pytest
import scipy.sparse

import spectre
from spectre.solver.likelihood import dispatch, dual_steps
from tests.families.oracle import FAMILIES, assert_optimal, make_family_problem
from tests.recording import record_calls

FEATURE_COUNT = 400


def force_dual(monkeypatch):
    """Select the dual wherever it applies."""
    estimate_cost = dispatch.estimate_dual_cost
    monkeypatch.setattr(dispatch, "estimate_dual_cost", lambda *args: 1e-9 * estimate_cost(*args))


@pytest.fixture
def solved_models(monkeypatch):
    return record_calls(monkeypatch, dual_steps.DualStepSolver, "_solve_model")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("to_matrix", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize(
    ("l1_ratio", "options"),
    [
        (0, {}),
        (0.02, {"weights": np.resize([1, 3, 0.1, 2, 0], 25), "standardize": True}),
        (0, {"lower": -0.01, "upper": 0.02, "intercept": False}),
        (0.02, {"penalty_factor": np.append(0, np.linspace(0.5, 2, FEATURE_COUNT - 1))}),
    ],
)
def test_path_is_optimal(monkeypatch, solved_models, family, to_matrix, l1_ratio, options):
    force_dual(monkeypatch)
    X, y = make_family_problem(family, 25, FEATURE_COUNT)
    options = options | {"family": family}
    path = spectre.fit_path(to_matrix(X), y, [1, 0.1, 0.05], l1_ratio=l1_ratio, tol=1e-9, **options)
    assert len(solved_models) >= 3
    for fit in path:
        assert_optimal(fit, X, y, 1e-4, **options)


@pytest.mark.parametrize("family", ["cox", "multinomial", "binomial"])
def test_wide_ridge_fit_near_interpolation_takes_few_steps(solved_models, family):
    X, y = make_family_problem(family, 20, 20_000)
    assert_optimal(spectre.fit(X, y, 0.01, family=family, l1_ratio=0), X, y, family=family)
    assert 0 < len(solved_models) < 40


def test_another_solver_continues_where_the_dual_is_ill_conditioned(monkeypatch):
    force_dual(monkeypatch)
    failures = record_calls(monkeypatch, dispatch.StepSelector, "record_slow_solver")
    X, y = make_family_problem("poisson", 25, FEATURE_COUNT)
    X[:, :3] *= 1e8
    assert_optimal(spectre.fit(X, y, 0.1, family="poisson", l1_ratio=0), X, y, family="poisson")
    assert failures
