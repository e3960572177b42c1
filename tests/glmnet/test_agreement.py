"""Agreement with the glmnet results that `reference.R` stores, and with published results."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import spectre
from tests.oracle import load_dataset, require_data_file

REFERENCE_LINES = Path(__file__).with_name("reference.csv").read_text().split()
GLMNET_RESULTS = {
    name: np.array(values, float) for name, *values in (line.split(",") for line in REFERENCE_LINES)
}


def generate_noise(i, j):
    return (i * i * 7919 + i * j * 104729 + j**3 * 1299709) % 10007 / 10007 - 0.5


# Indices start at 1, as in `reference.R`.
ROWS, FEATURES, OUTPUTS = np.arange(1, 81)[:, None], np.arange(1, 13), np.arange(1, 4)
X = generate_noise(ROWS, FEATURES) + 0.7 * generate_noise(ROWS, 50)
X = X * (1 + FEATURES % 3) + FEATURES / 4
Y = 2 * X[:, [0]] - OUTPUTS * X[:, [1]] + 0.5 * X[:, [4]] + 3 * generate_noise(ROWS, 60 + OUTPUTS)
y, WEIGHTS, FOLD_IDS = Y[:, 0], 1 + ROWS[:, 0] % 4, ROWS[:, 0] * 7 % 5
LAMBDAS = np.array([0.5, 0.1, 0.02])


def assert_matches_glmnet(path, name):
    actual = np.concatenate([path.intercept[..., None], path.coef], axis=-1)
    actual = (actual if actual.ndim == 2 else actual.transpose(1, 0, 2)).ravel()
    assert_allclose(actual, GLMNET_RESULTS[name], atol=2e-5)
    assert np.array_equal(actual == 0, GLMNET_RESULTS[name] == 0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("weights", {"weights": WEIGHTS}),
        ("standardize", {"weights": WEIGHTS, "standardize": True}),
        ("no_intercept", {"intercept": False, "standardize": True}),
        ("penalty_factor", {"penalty_factor": [0, 2, 0.5, 1.5] + [1] * 8, "standardize": True}),
        ("bounds", {"lower": -0.3, "upper": [1] + [0.1] * 11}),
    ],
)
def test_fit_path_matches_glmnet_for_each_option(name, options):
    # glmnet scales y to unit variance internally, which divides its L2 weight by `y_std`.
    weights = options.get("weights")
    y_offset = np.average(y, weights=weights) * options.get("intercept", True)
    y_std = np.average((y - y_offset) ** 2, weights=weights) ** 0.5
    scale = 0.5 + 0.5 / y_std
    path = spectre.fit_path(X, y, LAMBDAS * scale, l1_ratio=0.5 / scale, tol=1e-13, **options)
    assert_matches_glmnet(path, name)


def test_joint_path_matches_glmnet_mgaussian():
    path = spectre.fit_path(X, Y, LAMBDAS, joint=True, standardize=True, tol=1e-13)
    assert_matches_glmnet(path, "joint")


def test_relaxed_path_matches_glmnet():
    path = spectre.fit_path(X, y, LAMBDAS, l1_ratio=1, relax=0.75, tol=1e-13)
    assert_matches_glmnet(path, "relax")


@pytest.mark.parametrize(
    ("name", "options"), [("cv", {}), ("cv_weighted", {"weights": WEIGHTS, "standardize": True})]
)
def test_cross_validate_matches_cv_glmnet(name, options):
    alphas = 2 ** np.arange(1, -9.1, -0.25)
    cv = spectre.cross_validate(X, y, alphas, l1_ratio=1, folds=FOLD_IDS, tol=1e-12, **options)
    actual = np.hstack([cv.alpha_min, cv.alpha_1se, cv.mean_error, cv.standard_error])
    assert_allclose(actual, GLMNET_RESULTS[name], rtol=2e-5)


def test_fit_matches_elements_of_statistical_learning_table_3_3():
    X, y = load_dataset("prostate")
    train_mask = np.load(require_data_file("prostate.npz"))["train"].astype(bool)
    X = (X - X.mean(0)) / X.std(0, ddof=1)
    fit = spectre.fit(X[train_mask], y[train_mask], 0)
    expected = [2.465, 0.680, 0.263, -0.141, 0.210, 0.305, -0.288, -0.021, 0.267]
    assert_allclose([fit.intercept, *fit.coef], expected, atol=6e-4)
    fit = spectre.fit(X[train_mask], y[train_mask], 0.209, l1_ratio=1, standardize=True)
    expected = [2.468, 0.533, 0.169, 0, 0.002, 0.094, 0, 0, 0]
    assert_allclose([fit.intercept, *fit.coef], expected, atol=1e-3)
    assert fit.support.tolist() == [0, 1, 3, 4]
    assert np.mean((y - fit.predict(X))[~train_mask] ** 2) == pytest.approx(0.479, abs=6e-4)


def test_fit_matches_glmnet_quick_start_vignette():
    X, y = load_dataset("glmnet_quickstart")
    options = {"l1_ratio": 1, "standardize": True}
    assert spectre.fit_path(X, y, **options).alphas[0] == pytest.approx(1.630762, abs=1e-6)
    fit = spectre.fit(X, y, 0.5, **options)
    assert (fit.support + 1).tolist() == [1, 3, 5, 6, 14, 20]
    expected = [0.26131, 1.00555, 0.26771, -0.44765, 0.23793, -0.82309, -0.55537]
    assert_allclose([fit.intercept, *fit.coef[fit.support]], expected, atol=2e-5)
