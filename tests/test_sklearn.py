import pickle
import re
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from sklearn import config_context, linear_model
from sklearn.feature_selection import SelectFromModel
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, ShuffleSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import spectre
from spectre.sklearn import ElasticNet, ElasticNetCV, Lasso, LassoCV
from tests.oracle import assert_optimal, make_regression

ESTIMATOR_CLASSES = [ElasticNet, Lasso, ElasticNetCV, LassoCV]
X, y = make_regression(83, 12)


@parametrize_with_checks([estimator_class() for estimator_class in ESTIMATOR_CLASSES])
def test_estimators_pass_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_parameters_and_defaults_match_scikit_learn(estimator_class):
    expected = getattr(linear_model, estimator_class.__name__)().get_params() | {"tol": 1e-6}
    assert expected.items() <= estimator_class().get_params().items()
    assert ("l1_ratio" in expected) == ("l1_ratio" in estimator_class().get_params())


@pytest.mark.parametrize(
    ("estimator_class", "options", "target"),
    [
        (ElasticNet, {"alpha": 0.1}, y),
        (ElasticNet, {"alpha": 0.1}, y[:, None]),
        (Lasso, {"alpha": 0.1, "positive": True}, np.c_[y, -y]),
        (Lasso, {"fit_intercept": False}, y),
        (ElasticNetCV, {"l1_ratio": [0.2, 0.9], "alphas": 20, "eps": 1e-2}, y),
        (ElasticNetCV, {"l1_ratio": [0.2, 0.9], "alphas": [0.01, 1, 0.1]}, y),
        (LassoCV, {"positive": True, "cv": ShuffleSplit(3, random_state=0)}, y),
        (LassoCV, {"fit_intercept": False}, y),
        (LassoCV, {"alphas": 4, "cv": ShuffleSplit(1, random_state=0)}, y),
        (LassoCV, {"alphas": [0.1]}, y),
        (LassoCV, {"alphas": 1}, y),
        (LassoCV, {"alphas": [0.1, 1, 0.1]}, y),
        (LassoCV, {"alphas": 3}, np.full(83, 5.0)),
        (ElasticNetCV, {"l1_ratio": [0.2, 0.9], "alphas": 1}, y),
        (ElasticNetCV, {"l1_ratio": [0.5, 0.5], "alphas": 4}, y),
        (ElasticNetCV, {"l1_ratio": [0.9, 0.2, 0.9], "alphas": [0.1, 1]}, y),
    ],
)
@pytest.mark.parametrize("weights", [None, 1 + np.arange(83) % 3])
def test_fitted_attributes_match_scikit_learn(estimator_class, options, target, weights):
    options = options | {"tol": 1e-13, "max_iter": 10**6}
    reference_class = getattr(linear_model, estimator_class.__name__)
    expected = reference_class(**options).fit(X, target, sample_weight=weights)
    actual = estimator_class(**options).fit(X, target, sample_weight=weights)
    fitted_attributes = [name for name in vars(expected) if name.endswith("_")]
    for name in fitted_attributes:
        assert np.shape(getattr(actual, name)) == np.shape(getattr(expected, name)), name
        if name != "n_iter_":
            assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-6, err_msg=name)
    assert_allclose(actual.predict(X), expected.predict(X), atol=1e-6, strict=True)


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_docstring_lists_every_parameter_and_fitted_attribute(estimator_class):
    headers = re.findall(r"^(\w[\w, ]*?)(?: : .*)?\n    ", estimator_class.__doc__, re.MULTILINE)
    documented_names = set(", ".join(headers).split(", "))
    estimator = estimator_class().fit(pd.DataFrame(X).add_prefix("x"), y)
    assert documented_names == vars(estimator).keys()


def test_estimators_accept_the_shared_options():
    options = {"standardize": True, "penalty_factor": np.arange(12), "upper": 0.5, "relax": 0.5}
    assert_allclose(
        ElasticNet(0.1, **options).fit(X, y).coef_, spectre.fit(X, y, 0.1, **options).coef
    )
    model = ElasticNetCV(l1_ratio=[0.5, 1], max_features=4, relax=[0, 1], cv=GroupKFold(3))
    assert 0 < np.count_nonzero(model.fit(X, y, groups=np.arange(83) % 7).coef_) <= 4


def test_estimators_support_pipelines_grid_search_feature_selection_and_pickle():
    pipeline = make_pipeline(StandardScaler(), SelectFromModel(LassoCV()), ElasticNet())
    search = GridSearchCV(pipeline, {"elasticnet__alpha": [10, 0.01]}).fit(X, y)
    assert search.best_params_ == {"elasticnet__alpha": 0.01}
    assert np.array_equal(pickle.loads(pickle.dumps(search)).predict(X), search.predict(X))
    for model in (Lasso(0.3), ElasticNet(0.3)):
        is_selected = SelectFromModel(model, threshold=1e-9).fit(X, y).get_support()
        assert np.array_equal(is_selected, model.fit(X, y).coef_ != 0)


def test_failed_fit_leaves_the_estimator_unchanged():
    model = Lasso(0.1).fit(pd.DataFrame(X).add_prefix("x"), y)
    original_state = pickle.dumps(model)
    with pytest.raises(ValueError, match="NaN"):
        model.fit(X[:, :3] * np.nan, y)
    assert pickle.dumps(model) == original_state


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_pipeline_routes_metadata_as_with_scikit_learn(estimator_class):
    options = {"tol": 1e-13, "max_iter": 10**6}
    metadata = {"sample_weight": 1 + np.arange(83) % 3}
    score_metadata = metadata.copy()
    if estimator_class in (ElasticNetCV, LassoCV):
        options |= {"cv": GroupKFold(3), "alphas": 10}
        metadata |= {"groups": np.arange(83) % 7}
    with config_context(enable_metadata_routing=True):
        actual, expected = (
            make_pipeline(StandardScaler(), model_class(**options)).fit(X, y, **metadata)
            for model_class in (estimator_class, getattr(linear_model, estimator_class.__name__))
        )
        assert_allclose(actual[-1].coef_, expected[-1].coef_, atol=1e-6)
        expected_score = expected.score(X, y, **score_metadata)
        assert actual.score(X, y, **score_metadata) == pytest.approx(expected_score)


def test_splitter_receives_the_metadata_that_it_requests():
    class OrderedKFold(KFold):
        __metadata_request__split: ClassVar = {"order": True}

        def split(self, X, y=None, groups=None, order=None):
            return ((order[train], order[test]) for train, test in super().split(X))

    order = np.random.default_rng(0).permutation(83)
    expected = LassoCV(cv=3).fit(X[order], y[order]).mse_path_
    with config_context(enable_metadata_routing=True):
        model = LassoCV(cv=OrderedKFold(3))
        assert_allclose(model.fit(X, y, order=order).mse_path_, expected, rtol=1e-3)
        with pytest.raises(TypeError, match="groups"):
            LassoCV().fit(X, y, groups=order)
    with pytest.raises(ValueError, match=r"order.*enable_metadata_routing=True"):
        model.fit(X, y, order=order)


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_estimators_solve_to_round_off_with_zero_tol(estimator_class):
    assert estimator_class(tol=0).fit(X, y).dual_gap_ < 1e-13 * y.var()


@pytest.mark.parametrize("shape", [(83, 12), (20, 100)])
@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csc_array])
@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
def test_functions_solve_to_round_off_with_zero_tol(shape, convert, l1_ratio):
    features, target = make_regression(*shape)
    path = spectre.fit_path(convert(features), target, 10, l1_ratio=l1_ratio, tol=0)
    assert path.converged.all()
    assert_optimal(path[-1], features, target, tol=1e-10)
