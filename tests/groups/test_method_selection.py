"""Problems on which the choice among the group solver's methods decides the time."""

import numpy as np
import pytest
import scipy.sparse

import spectre
from spectre.solver.groups import solver
from tests.families.oracle import draw_target
from tests.groups.oracle import assert_optimal, force_method
from tests.recording import record_calls


def test_descent_resumes_after_radial_steps_fail(monkeypatch):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(60, 1500)), rng.normal(size=60)
    monkeypatch.setattr(solver, "minimize_over_norms", lambda iterate, *_: iterate)
    radial_calls = record_calls(monkeypatch, solver.GroupSolver, "_solve_radially")
    newton_calls = record_calls(monkeypatch, solver.GroupSolver, "_solve_by_newton")
    options = {"feature_groups": np.arange(1500) // 30}
    with force_method("radial"):
        path = spectre.fit_path(X, y, [0.1, 0.05], l1_ratio=0.01, **options)
    assert_optimal(path[-1], X, y, 1e-2, **options)
    assert radial_calls
    assert not newton_calls


@pytest.mark.parametrize("family", ["gaussian", "binomial", "multinomial", "cox"])
@pytest.mark.parametrize("options", [{}, {"within_group_ratio": 0.3, "lower": -0.5}])
def test_steps_on_the_support_solve_sparse_groups(monkeypatch, family, options):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 240)).cumsum(axis=1) * (rng.random((100, 240)) < 0.1) / 5
    eta = X[:, 5::40] @ rng.normal(size=(6, 3 if family == "multinomial" else 1))
    y = eta[:, 0] + rng.normal(size=100) if family == "gaussian" else draw_target(family, eta, rng)
    has_moved = record_calls(
        monkeypatch, solver, "take_support_step", lambda args, result: result[0] is not args[0]
    )
    monkeypatch.setattr("spectre.solver.dispatch.should_precompute_gram", lambda *_: False)
    monkeypatch.setattr("spectre.solver.cost_model.estimate_group_newton_cost", lambda *_: np.inf)
    options = options | {"feature_groups": np.arange(240) // 4, "family": family}
    with force_method("support"):
        path = spectre.fit_path(
            scipy.sparse.csr_array(X), y, [0.004, 0.002], l1_ratio=1, tol=1e-8, **options
        )
    assert_optimal(path[-1], X, y, 1e-4, **options)
    assert sum(has_moved) >= 2
