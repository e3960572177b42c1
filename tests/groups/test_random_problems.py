"""The gap bounds the true error, on random groups of every family and with every method.

`CASES=100000 pytest tests/groups/test_random_problems.py` is the long run, on fresh seeds.
"""

import warnings
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import scipy.sparse

import spectre
from tests.families.test_random_problems import CASE_COUNT, FIRST_SEED, check_path, draw_case
from tests.groups.oracle import METHODS, evaluate_fit, force_method
from tests.solver.test_extreme_scales import generate_case

CASES_PER_TEST = 50


def draw_groups(options, feature_count, rng):
    """Return `options` with random groups, in which the penalty factors are constant."""
    labels = rng.integers(max(feature_count // rng.choice([1, 3, 10]), 1), size=feature_count)
    options = options | {"feature_groups": labels}
    if "penalty_factor" in options:
        options["penalty_factor"] = options["penalty_factor"][labels]
    return options | {"within_group_ratio": rng.choice([0, 0, 0.3, 0.99])}


def check_case(seed):
    """Return "separated", "uncertified" or "certified"."""
    X, y, options, rng = draw_case(seed)
    if options["family"] in ("gamma", "tweedie") and rng.random() < 0.8:
        options = {name: options[name] for name in options.keys() - {"tweedie_power"}}
        y, options["family"] = np.log1p(y), "gaussian"
    options = draw_groups(options, X.shape[1], rng)
    data = scipy.sparse.csr_array(X) if rng.random() < 0.3 else X
    tol = rng.choice([1e-1, 1e-3, 1e-6, 1e-6])
    arguments = options | {"l1_ratio": rng.choice([0.5, 0.95, 1, 1])}
    try:
        start = spectre.fit_path(data, y, 1, **arguments)[0]
    except ValueError as error:
        if "Separation" not in str(error):
            raise
        assert (options["penalty_factor"] == 0).any()
        return "separated"
    alphas = start.alpha * np.geomspace(1, 10 ** rng.uniform(-5, 0), rng.choice([2, 12]))
    with force_method(METHODS[rng.integers(len(METHODS))]):
        path = spectre.fit_path(data, y, alphas, tol=tol, **arguments)
    evaluate = partial(evaluate_fit, X=X, y=y, **options)
    return check_path(path, X, y, arguments, evaluate, rng)


def check_extreme_case(seed):
    """Compare two routes on features of extreme scales. Return "uncertified" or "certified"."""
    case, rng = generate_case(seed), np.random.default_rng(seed)
    case = replace(case, options=draw_groups(case.options, case.X.shape[1], rng))
    fits = [case.compute_fit(), replace(case, route="sparse", options=case.options | {"tol": 0})]
    fits[1] = fits[1].compute_fit()
    null_objective = float(np.average(case.y**2, 0, case.weights).sum())
    for fit, other in (fits, fits[::-1]):
        assert fit.objective <= null_objective * (1 + 1e-12)
        assert fit.objective - fit.gap <= other.objective + other.gap + 1e-6 * null_objective
        if fit.converged and other.converged:
            assert fit.objective - other.objective <= fit.gap + 1e-6 * null_objective
    return "certified" if fits[0].converged else "uncertified"


def count_uncertified(check, batch):
    outcomes = []
    for seed in range(FIRST_SEED, FIRST_SEED + CASES_PER_TEST):
        with warnings.catch_warnings(action="ignore", category=spectre.ConvergenceWarning):
            try:
                outcomes.append(check(seed + batch * CASES_PER_TEST))
            except BaseException as error:
                error.add_note(f"seed {seed + batch * CASES_PER_TEST}")
                raise
    return outcomes.count("uncertified")


@pytest.mark.parametrize("batch", range(max(CASE_COUNT // CASES_PER_TEST, 4)))
def test_gap_bounds_true_error(batch):
    assert count_uncertified(check_case, batch) <= (2 if CASE_COUNT else 0)


@pytest.mark.parametrize("batch", range(max(CASE_COUNT // CASES_PER_TEST // 10, 1)))
def test_routes_agree_within_their_gaps_at_extreme_scales(batch):
    assert count_uncertified(check_extreme_case, batch) <= 0.2 * CASES_PER_TEST


def test_bounded_unpenalized_feature_does_not_drift_in_all_classes():
    assert check_case(121) == "certified"
