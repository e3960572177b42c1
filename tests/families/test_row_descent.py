"""Newton steps without a Hessian: descent on the rows, and conjugate residuals on the support."""

import numpy as np
import pytest
import scipy.sparse

import spectre
from spectre.solver.likelihood import dispatch, row_descent
from tests.families.oracle import FAMILIES, assert_optimal, draw_target, make_family_problem
from tests.recording import record_calls


@pytest.fixture
def sweep_counts(monkeypatch):
    """Force descent, and return a list of the sweeps of each kernel call."""
    monkeypatch.setattr(dispatch, "_ROW_OVERHEAD", -1e12)
    monkeypatch.setattr("spectre.matrix.sparse._MAX_DENSE_SIZE", -np.inf)
    return record_calls(
        monkeypatch, row_descent, "run_sweeps", lambda args, result: result[0] - args[-1][0]
    )


def make_correlated_problem(family):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, 30)).cumsum(axis=1) * (rng.random((150, 1)) < 0.7)
    eta = X[:, ::10] @ rng.normal(size=(3, 3 if family == "multinomial" else 1))
    return X, draw_target(family, eta / eta.std(), rng)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("to_matrix", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize(
    "options",
    [{"l1_ratio": 1}, {"l1_ratio": 0}, {"l1_ratio": 0.5, "lower": -0.05, "intercept": False}],
)
def test_descent_is_optimal_on_correlated_features(sweep_counts, family, to_matrix, options):
    X, y = make_correlated_problem(family)
    fit = spectre.fit(to_matrix(X), y, 0.01, family=family, tol=1e-9, **options)
    assert sum(sweep_counts) > 20
    assert_optimal(
        fit, X, y, 1e-4, family=family, **{k: v for k, v in options.items() if k != "l1_ratio"}
    )


def test_ill_conditioned_ridge_fit_takes_a_bounded_number_of_sweeps(sweep_counts):
    X, y = make_correlated_problem("binomial")
    assert spectre.fit(X, y, 1e-4, family="binomial", l1_ratio=0).converged
    assert sum(sweep_counts) < 600


def test_cox_ridge_near_interpolation_takes_a_bounded_number_of_sweeps(sweep_counts, monkeypatch):
    monkeypatch.setattr(dispatch, "estimate_dual_cost", lambda *_: np.inf)
    X, y = make_family_problem("cox", 30, 300)
    fit = spectre.fit(X, y, 1e-3, family="cox", l1_ratio=0)
    assert_optimal(fit, X, y, family="cox")
    assert sum(sweep_counts) < 5000
