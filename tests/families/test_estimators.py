"""The scikit-learn estimators of the other families."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.utils.estimator_checks import parametrize_with_checks

import spectre
from spectre import sklearn as estimators
from tests.families.oracle import make_family_problem

NAMES = [
    "LogisticRegression",
    "LogisticRegressionCV",
    "PoissonRegressor",
    "GammaRegressor",
    "TweedieRegressor",
]
PRECISE = {"tol": 1e-12, "max_iter": 10**4}


@parametrize_with_checks(
    [
        *(getattr(estimators, name)() for name in [*NAMES, "CoxRegressor"] if "CV" not in name),
        estimators.LogisticRegressionCV(cv=3),  # One check has only three rows in each class.
        estimators.TweedieRegressor(power=1.5),
    ]
)
def test_estimators_pass_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("name", NAMES)
def test_parameters_and_defaults_match_scikit_learn(name):
    expected = getattr(linear_model, name)().get_params() | {"tol": 1e-6}
    if name == "LogisticRegressionCV":
        expected["scoring"] = None
    assert expected.items() <= getattr(estimators, name)().get_params().items()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("name", "family", "options"),
    [
        ("LogisticRegression", "binomial", {}),
        ("LogisticRegression", "binomial", {"C": 0.2, "l1_ratio": 1, "class_weight": "balanced"}),
        (
            "LogisticRegression",
            "multinomial",
            {"alpha": 3, "l1_ratio": 0.5, "class_weight": {0: 2}},
        ),
        ("LogisticRegression", "multinomial", {"fit_intercept": False}),
        ("PoissonRegressor", "poisson", {"alpha": 0.1, "l1_ratio": 0.5}),
        ("GammaRegressor", "gamma", {}),
        ("TweedieRegressor", "gamma", {"alpha": 0.1}),
        ("TweedieRegressor", "tweedie", {"power": 1.3, "alpha": 0.1, "l1_ratio": 1}),
    ],
)
def test_fit_matches_scikit_learn(name, family, options):
    (X, y), weights = make_family_problem(family), 1.0 + np.arange(80) % 3
    actual = pickle.loads(pickle.dumps(getattr(estimators, name)(**options).fit(X, y, weights)))
    expected = getattr(linear_model, name)(solver="newton-cd-gram", **PRECISE, **options).fit(
        X, y, weights
    )
    assert_allclose(actual.coef_, expected.coef_, atol=1e-6, strict=True)
    assert_allclose(actual.intercept_, expected.intercept_, atol=1e-6)
    assert_allclose(actual.predict(X), expected.predict(X), rtol=1e-5)
    assert actual.score(X, y, weights) == pytest.approx(expected.score(X, y, weights))
    if name == "LogisticRegression":
        assert_allclose(actual.predict_proba(X), expected.predict_proba(X), atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [{"scoring": "neg_log_loss", "l1_ratios": [0, 0.7]}, {"scoring": "accuracy", "refit": False}],
)
@pytest.mark.parametrize("family", ["binomial", "multinomial"])
def test_logistic_cv_matches_scikit_learn(family, options):
    X, y = make_family_problem(family)
    y, options = (
        np.array(["x", "y", "z"])[y.astype(int)],
        options | {"alphas": [10, 3, 0.3], **PRECISE},
    )
    actual = estimators.LogisticRegressionCV(**options).fit(X, y)
    expected = linear_model.LogisticRegressionCV(solver="newton-cd-gram", **options).fit(X, y)
    for name in "scores_", "coefs_paths_", "alpha_", "l1_ratio_", "coef_", "intercept_":
        assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-5, err_msg=name)
    assert_array_equal(actual.predict(X), expected.predict(X))
    assert actual.score(X, y) == pytest.approx(expected.score(X, y), abs=1e-6)


def test_logistic_cv_passes_groups_to_splitter():
    estimator = estimators.LogisticRegressionCV(cv=GroupKFold(4))
    assert (
        len(estimator.fit(*make_family_problem("binomial"), groups=np.arange(80) % 4).scores_) == 4
    )


def test_tweedie_rejects_loss_that_is_not_convex():
    with pytest.raises(ValueError, match="power=3 with link='auto' is not supported"):
        estimators.TweedieRegressor(power=3).fit(*make_family_problem("gamma"))


def test_cox_regressor_follows_scikit_survival():
    X, columns = make_family_problem("cox")
    y = np.rec.fromarrays([columns[:, 1] == 1, columns[:, 0]], names="event,time")
    search = GridSearchCV(estimators.CoxRegressor(), {"alpha": [100, 0.05]}).fit(pd.DataFrame(X), y)
    estimator, fit = (
        search.best_estimator_,
        spectre.fit(X, columns, 0.05, family="cox", ties="breslow"),
    )
    assert search.cv_results_["mean_test_score"][0] == 0.5
    assert_allclose(estimator.predict(X), fit.decision_function(X))
    expected = fit.predict_survival(X, estimator.unique_times_)
    assert_allclose(estimator.predict_survival_function(X, return_array=True), expected)
    function = estimator.predict_cumulative_hazard_function(X)[3]
    assert_allclose(np.exp(-function([-1, 2.5])), fit.predict_survival(X, [-1, 2.5])[3])
