"""Updating, merging and pickling `Moments`."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_allclose

import spectre
from spectre.parametric import ElasticLinear
from tests.oracle import assert_optimal, assert_path_optimal, make_regression
from tests.test_options import make_option_sets, make_problem


@pytest.mark.parametrize("name", make_option_sets(1, 5))
def test_fit_path_on_merged_and_pickled_moments_is_optimal(name):
    (X, y), options = make_problem((90, 9)), make_option_sets(90, 9)[name]
    weights = options.get("weights", np.ones(90))
    first = spectre.Moments()
    for rows in (slice(0, 0), slice(0, 1), slice(1, 50)):
        first.update(X[rows], y[rows], weights[rows])
    second = spectre.Moments().update(scipy.sparse.csr_array(X[50:]), y[50:], weights[50:])
    original_pickle = pickle.dumps(first)
    total = pickle.loads(pickle.dumps(sum([first, spectre.Moments(), second])))
    assert pickle.dumps(first) == original_pickle
    path = spectre.fit_path(total, alphas=6, **options | {"weights": None})
    assert_path_optimal(path, X, y, **options)


def test_moments_match_features_by_name_and_reject_invalid_rows():
    X, y = make_regression()
    frame = pd.DataFrame(X).add_prefix("x")
    first = spectre.Moments().update(frame[:20], y[:20])
    second = spectre.Moments().update(frame.iloc[40:, ::-1], y[40:])
    total = first.update(frame.iloc[20:40, ::-1], y[20:40]) + second
    for invalid_arguments, message in (
        ((X[:, :3], y), "8 columns and 1 outputs"),
        ((X * np.nan, y), "NaN"),
    ):
        with pytest.raises(ValueError, match=message):
            total.update(*invalid_arguments)
    module = ElasticLinear(model=torch.nn.Linear(8, 1).double(), alpha=0.1).fit(total)
    assert_allclose(module.weight.detach().cpu()[0], spectre.fit(X, y, 0.1).coef)
    assert module.feature_names == tuple(frame.columns)


def test_pickled_moments_of_format_1_can_be_loaded():
    moments = pickle.loads(Path(__file__).with_name("format-1.moments").read_bytes())
    assert_optimal(spectre.fit(moments, alpha=0.1), *make_regression(output_count=2))
