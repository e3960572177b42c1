"""Agreement with R's glmnet and survival on real data in its own units."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import spectre
from spectre.inputs.targets import to_survival_target
from spectre.selection.concordance import compute_concordance
from tests.families.oracle import assert_gap_bounds_error, assert_optimal, load_family_dataset
from tests.families.write_reference import (
    COXPH_FEATURE_COUNT,
    GLMNET_CASES,
    REFERENCE_FILE,
    get_coxph_weights,
)

REFERENCE = json.loads(REFERENCE_FILE.read_text())


@pytest.mark.parametrize("key", [key for key in REFERENCE if key.startswith("glmnet")])
def test_coefficients_and_score_match_glmnet(key):
    (_, name, ties), expected = key.split(), REFERENCE[key]
    (X, y, options), (family, alphas) = load_family_dataset(name), GLMNET_CASES[name]
    path = spectre.fit_path(
        X, y, alphas, family=family, ties=ties, standardize=True, tol=1e-12, **options
    )
    coef = np.zeros(path.coef.shape)
    coef.put(np.array(expected["indices"], int), expected["coef"])
    scale = np.abs(coef).max()
    assert_allclose(path.coef, coef, rtol=1e-3, atol=2e-5 * scale)
    assert_allclose(path.intercept.ravel(), expected["intercept"], rtol=1e-3, atol=1e-4)
    if family != "cox":  # glmnet's saturated Cox likelihood is always Breslow's.
        assert_allclose(
            [fit.score(X, y, **options) for fit in path], expected["explained"], atol=1e-5
        )


@pytest.mark.parametrize("key", [key for key in REFERENCE if key.startswith("coxph")])
def test_unpenalized_cox_fit_curve_and_concordance_match_survival(key):
    (_, name, ties), expected = key.split(), REFERENCE[key]
    X, y, options = load_family_dataset(name)
    X, weights, strata = (
        X[:, :COXPH_FEATURE_COUNT],
        get_coxph_weights(len(y)),
        options.get("strata"),
    )
    fit = spectre.fit(X, y, 0, family="cox", ties=ties, weights=weights, strata=strata)
    assert_allclose(fit.coef, expected["coef"], rtol=1e-7)
    survival = fit.predict_survival(
        X[:1], expected["times"], strata=None if strata is None else strata[:1]
    )
    assert_allclose(survival[0], expected["survival"], rtol=1e-7)
    events, intervals, _ = to_survival_target(y, strata)
    concordance = compute_concordance(intervals, events, weights, fit.decision_function(X)[None])
    assert_allclose(concordance, expected["concordance"], rtol=1e-6)


@pytest.mark.parametrize(
    "name", ["colon", "spam", "we8there", "srbct", "bikeshare", "car_severity", "nki70", "cgd"]
)
def test_default_path_on_unscaled_data_is_certified(name):
    family = {"colon": "binomial", "nki70": "cox"}.get(name) or GLMNET_CASES[name][0]
    X, y, options = load_family_dataset(name)
    path = spectre.fit_path(X, y, 20, family=family, **options)
    assert path.converged.all()
    assert not path[0].coef.any()
    options = options | {"family": family}
    optimal_fit = spectre.fit(X, y, path.alphas[8], tol=0, **options)
    assert_optimal(optimal_fit, X, y, 1e-4, **options)
    for fit in path[8], spectre.fit(X, y, path.alphas[8], **options):
        assert_gap_bounds_error(fit, optimal_fit, X, y, **options)
