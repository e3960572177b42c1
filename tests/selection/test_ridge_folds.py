"""Ridge cross-validation on wide data, whose folds share one n × n Gram matrix."""

import warnings

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge

import spectre
from spectre.matrix.base import DesignMatrix
from tests.oracle import make_regression

ALPHAS = np.geomspace(10, 1e-3, 8)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("outlier_scale", [1, 1e3])
@pytest.mark.parametrize("to_matrix", [np.asarray, scipy.sparse.csr_array])
def test_fold_paths_match_scikit_learn(intercept, outlier_scale, to_matrix):
    X, y = make_regression(30, 300)
    X[0] *= outlier_scale
    weights, fold_ids = np.arange(1, 31) % 4 * 1.0, np.arange(30) % 3
    options = {"weights": weights, "intercept": intercept, "l1_ratio": 0, "folds": fold_ids}
    cv = spectre.cross_validate(to_matrix(X), y, ALPHAS, **options)
    for fold, path in enumerate(cv.fold_paths):
        train_weights = weights * (fold_ids != fold)
        assert path.converged.all()
        for alpha, coef in zip(ALPHAS, path.coef, strict=True):
            ridge = Ridge(alpha * train_weights.sum(), fit_intercept=intercept, solver="svd")
            assert_allclose(coef, ridge.fit(X, y, train_weights).coef_, atol=1e-5)


def test_folds_compute_one_row_gram_matrix(monkeypatch):
    calls, compute_row_gram = [], DesignMatrix.compute_row_gram

    def record_call(*arguments):
        calls.append(arguments)
        return compute_row_gram(*arguments)

    monkeypatch.setattr(DesignMatrix, "compute_row_gram", record_call)
    spectre.cross_validate(*make_regression(30, 300), ALPHAS, l1_ratio=0)
    assert len(calls) == 1


def test_huge_row_does_not_affect_the_fold_that_holds_it_out():
    X, y = make_regression(30, 300)
    X[0] *= 1e9
    fold_ids = np.arange(30) % 3
    # The other folds train on that row.
    with warnings.catch_warnings(action="ignore", category=spectre.ConvergenceWarning):
        path = spectre.cross_validate(X, y, ALPHAS, l1_ratio=0, folds=fold_ids).fold_paths[0]
    expected = spectre.fit_path(X[fold_ids > 0], y[fold_ids > 0], ALPHAS, l1_ratio=0)
    assert path.converged.all()
    assert_allclose(path.objective, expected.objective, rtol=1e-6)
