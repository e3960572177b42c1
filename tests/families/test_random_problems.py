"""The gap bounds the true error, on random problems of every family.

`CASES=100000 pytest tests/families/test_random_problems.py` is the long run, on fresh seeds.
"""

import os
import secrets
import warnings
from functools import partial

import numpy as np
import pytest
import scipy.sparse

import spectre
from tests.families.oracle import FAMILIES, draw_target, evaluate_fit
from tests.families.test_dual_steps import force_dual

CASE_COUNT = int(os.environ.get("CASES", "0"))
FIRST_SEED = secrets.randbelow(2**40) if CASE_COUNT else 0
CASES_PER_TEST = 60


def draw_case(seed):
    """Return `X`, `y`, the options that define the objective, and the generator."""
    rng = np.random.default_rng(seed)
    family, n, p = (
        FAMILIES[seed % len(FAMILIES)],
        rng.integers(8, 60),
        rng.choice([1, 3, 8, 20, 70]),
    )
    k = (
        rng.integers(2, 5)
        if family == "multinomial"
        else 1 + (family != "cox" and rng.random() < 0.2)
    )
    X = rng.standard_t(rng.choice([2, 30]), (n, p)) + rng.choice([0, 1, 30]) * rng.normal(
        size=(n, 1)
    )
    X *= rng.random((n, p)) < rng.choice([0.2, 1, 1])
    signal = X[:, :3] @ rng.normal(size=(min(3, p), k))
    eta = np.clip(rng.choice([0.3, 1, 5]) * signal / (signal.std() + 1e-9), -8, 8)
    y, options = draw_target(family, eta, rng), {"family": family}
    if p > 2 and rng.random() < 0.2:
        X[:, -1], X[:, -2] = X[:, 0], 1.0
    if rng.random() < 0.4:
        X = (X + rng.choice([0, 100]) * rng.normal(size=p)) * 10.0 ** rng.uniform(-3, 3, p)
    if family in ("poisson", "gamma", "tweedie"):
        y = y * rng.choice([1, 1, 1e-3, 1e4])
    if family == "binomial" and rng.random() < 0.2:
        y = np.where(rng.random(y.shape) < 0.5, y, rng.random(y.shape))
    if family == "tweedie":
        options["tweedie_power"] = rng.choice([1.0, 1.1, 1.5, 1.9])
    if family == "cox":
        options["ties"] = rng.choice(["efron", "breslow"])
        if rng.random() < 0.4:
            y = np.column_stack([y[:, 0] - rng.choice([0.5, 1, 3, 100], n), y])
        if rng.random() < 0.3:
            options["strata"] = rng.integers(3, size=n)
    draws = {
        "weights": rng.choice([0, 0.1, 1, 3], n) + (np.arange(n) < 4),
        "offset": rng.normal(size=(n, k))
        + rng.choice([0, 20]) * (family in ("cox", "multinomial")),
        "intercept": False,
        "standardize": True,
        "penalty_factor": rng.choice([0, 0.5, 1, 2, np.inf], p, p=[0.05, 0.3, 0.3, 0.3, 0.05]),
        "lower": -rng.choice([0, 0.1, np.inf], p),
        "upper": rng.choice([0, 0.1, np.inf], p),
        "joint": True,
    }
    return (
        X,
        y,
        options | {name: value for name, value in draws.items() if rng.random() < 0.25},
        rng,
    )


def check_path(path, X, y, options, evaluate, rng):
    """Compare a random fit with the optimum. `evaluate` returns its objective and KKT violation."""
    fit = path[rng.integers(len(path))]
    best = spectre.fit(X, y, fit.alpha, tol=1e-10, **options)
    objective, _ = evaluate(fit)
    best_objective, violation = evaluate(best)
    scale = 1 + (np.mean(y) if options["family"] in ("poisson", "tweedie") else 0)
    roundoff = 1e-12 * (scale + objective)
    assert objective - best_objective <= fit.gap + roundoff
    assert best_objective - objective <= best.gap + roundoff
    assert abs(fit.objective - objective) <= 1e-7 * objective + 1e3 * roundoff
    if best.converged:
        assert violation <= 1e-3 * (scale + objective)
    is_certified = path.converged.all() and best.gap <= 1e-6 * best.objective + roundoff
    return "certified" if is_certified else "uncertified"


def check_case(seed):
    """Return "separated", "uncertified" or "certified"."""
    X, y, options, rng = draw_case(seed)
    data = scipy.sparse.csr_array(X) if rng.random() < 0.3 else X
    l1_ratio, tol = rng.choice([0, 0.5, 0.95, 1, 1]), rng.choice([1e-1, 1e-3, 1e-6, 1e-6])
    arguments = options | {"l1_ratio": l1_ratio}
    try:
        max_alpha = spectre.fit_path(data, y, 1, **arguments).alphas[0]
    except ValueError as error:
        if "Separation" not in str(error):
            raise
        assert (options["penalty_factor"] == 0).any()
        return "separated"
    alphas = max_alpha * np.geomspace(
        1, 10 ** rng.uniform(-5 if l1_ratio else -8, 0), rng.choice([2, 12])
    )
    path = spectre.fit_path(data, y, alphas, tol=tol, **arguments)
    evaluate = partial(evaluate_fit, X=X, y=y, **options)
    return check_path(path, X, y, arguments, evaluate, rng)


@pytest.mark.parametrize("batch", range(max(CASE_COUNT // CASES_PER_TEST, 6)))
def test_gap_bounds_true_error(batch, monkeypatch):
    if batch % 2:  # These are the methods of larger problems: sparse blocks, and row descent.
        monkeypatch.setattr("spectre.matrix.sparse._MAX_DENSE_SIZE", -np.inf)
        monkeypatch.setattr("spectre.solver.likelihood.dispatch._ROW_OVERHEAD", -2e6)
    if batch % 3 == 2:
        force_dual(monkeypatch)
    outcomes = []
    for seed in range(
        FIRST_SEED + batch * CASES_PER_TEST, FIRST_SEED + (batch + 1) * CASES_PER_TEST
    ):
        with warnings.catch_warnings(action="ignore", category=spectre.ConvergenceWarning):
            try:
                outcomes.append(check_case(seed))
            except BaseException as error:
                error.add_note(f"seed {seed}")
                raise
    assert outcomes.count("uncertified") <= (2 if CASE_COUNT else 0)


@pytest.mark.parametrize("seed", [638, 4645, 1003364])
def test_long_step_with_small_predicted_decrease_is_line_searched(seed):
    assert check_case(seed) == "certified"


@pytest.mark.parametrize("seed", [1055806, 1056934])
def test_tweedie_row_of_zero_target_may_have_any_low_linear_predictor(seed):
    assert check_case(seed) == "certified"


def test_separation_within_bounds_is_detected():
    assert check_case(1054345) == "separated"


def test_step_is_solved_accurately_after_the_line_search_reaches_round_off():
    assert check_case(1010181) == "certified"


def test_nearly_singular_hessian_is_damped():
    assert check_case(1065473) == "certified"
