"""The default grid reaches the minimum error regardless of the features' scales."""

import numpy as np
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_allclose

import spectre
from spectre.parametric import ElasticLinear
from tests.oracle import compute_max_alpha, load_dataset


def generate_data(scale, shape=(500, 20)):
    rng = np.random.default_rng(0)
    X = rng.normal(size=shape)
    y = 3 * X[:, 0] - 2 * X[:, 1] + 0.5 * rng.normal(size=len(X))
    X[:, -1] *= scale
    return X, y


@pytest.mark.parametrize("scale", [1e3, 1e6, 1e12])
@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
def test_default_grid_reaches_the_signal_despite_a_large_scale_noise_feature(scale, l1_ratio):
    X, y = generate_data(scale)
    assert spectre.cross_validate(X, y, l1_ratio=l1_ratio).best.score(X, y) > 0.98
    assert spectre.fit_path(X, y, l1_ratio=l1_ratio)[-1].score(X, y) > 0.98


@pytest.mark.parametrize("shape", [(500, 20), (100, 400)])
def test_default_grid_reaches_small_scale_features_for_every_input_and_option(shape):
    X, y = generate_data(1e6, shape)
    for arguments in ((X, y), (scipy.sparse.csr_array(X), y), ([(X, y)],)):
        assert spectre.cross_validate(*arguments).best.score(X, y) > 0.97
        assert spectre.fit_path(*arguments, l1_ratio=1)[-1].score(X, y) > 0.95
    for options in ({"joint": True}, {"per_output": True}, {"lower": -3}, {"relax": [0, 1]}):
        assert spectre.cross_validate(X, np.c_[y, y], **options).best.score(X, np.c_[y, y]) > 0.97
    module = ElasticLinear(model=torch.nn.Linear(shape[1], 1).double())
    module.fit_cv(X, y)
    assert module.score(X, y) > 0.97


def test_cross_validate_finds_a_weak_signal_beyond_an_error_plateau():
    X, _ = generate_data(1e9)
    y = 1e4 * X[:, -1] / 1e9 + X[:, 0] + 0.01 * np.random.default_rng(1).normal(size=500)
    assert spectre.cross_validate(X, y).mean_error.min() < 2e-4


@pytest.mark.parametrize("seed", range(6))
def test_min_error_on_unscaled_ames_does_not_depend_on_the_seed(seed):
    assert spectre.cross_validate(*load_dataset("ames"), seed=seed).mean_error.min() < 0.02


def test_standardized_grid_ignores_the_scales():
    X, y = generate_data(1e6)
    expected = compute_max_alpha(X / X.std(axis=0), y) * np.geomspace(1, 1e-3, 100)
    for function in (spectre.fit_path, spectre.cross_validate):
        assert_allclose(function(X, y, l1_ratio=1, standardize=True).alphas, expected)
