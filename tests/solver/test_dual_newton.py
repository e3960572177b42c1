"""The dual Newton solver, on paths with far more selected features than rows."""

import numpy as np
import pytest
import scipy.sparse

import spectre
from spectre.solver.quadratic.dual_newton import DualNewtonSolver
from tests.oracle import assert_path_optimal, compute_max_alpha, make_regression

OPTION_SETS = {
    "default": {},
    "bounded": {"lower": -0.02, "upper": 0.05},
    "unpenalized": {"penalty_factor": np.r_[0.0, 0.0, np.inf, np.ones(597)]},
}
RELATIVE_GRIDS = {
    "log-spaced": np.geomspace(1, 1e-3, 40),
    "irregular": np.sort(10 ** np.random.default_rng(0).uniform(-3, 0, 40))[::-1],
}


@pytest.fixture
def factorized_alphas(monkeypatch):
    """Record the alpha of each Hessian factorization."""
    alphas, factorize = [], DualNewtonSolver._factor_hessian
    monkeypatch.setattr(
        DualNewtonSolver,
        "_factor_hessian",
        lambda *args: alphas.append(args[-1]) or factorize(*args),
    )
    return alphas


@pytest.mark.parametrize("tol", [1e-6, 1e-11])
@pytest.mark.parametrize("grid_name", RELATIVE_GRIDS)
@pytest.mark.parametrize("option_set", OPTION_SETS)
@pytest.mark.parametrize("container", [np.asarray, scipy.sparse.csc_array])
def test_dual_newton_path_is_optimal(factorized_alphas, container, option_set, grid_name, tol):
    X, y = make_regression(30, 600)
    alphas = compute_max_alpha(X, y, 0.01) * RELATIVE_GRIDS[grid_name]
    path = spectre.fit_path(
        container(X), y, alphas, l1_ratio=0.01, tol=tol, **OPTION_SETS[option_set]
    )
    assert factorized_alphas
    assert_path_optimal(path, X, y, tol=tol, **OPTION_SETS[option_set])


def test_dual_newton_factorizes_once_for_most_alphas_of_fine_grid(factorized_alphas):
    X, y = make_regression(60, 2000)
    spectre.fit_path(
        X, y, compute_max_alpha(X, y, 0.01) * np.geomspace(1, 1e-2, 100), l1_ratio=0.01
    )
    assert 0 < len(factorized_alphas) < 1.5 * len(set(factorized_alphas))
