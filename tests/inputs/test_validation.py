"""Each entry point rejects invalid input with a specific message, and changes no state."""

import numpy as np
import pytest
import scipy.sparse
import torch
from torch import nn

import spectre
from spectre.parametric import ElasticLinear
from tests.oracle import make_regression

X, Y = make_regression(20, 4)


def replace_entry(array, index, value, dtype=float):
    array = array.astype(dtype)
    array[index] = value
    return array


def fit_module(*arguments, **options):
    module = ElasticLinear(model=nn.Linear(4, 1))
    original_weight = module.weight.clone()
    try:
        module.fit(*arguments, **options)
    finally:
        assert torch.equal(module.weight, original_weight)
        assert not module.is_trained


ENTRY_POINTS = {
    "fit": lambda X, y, weights: spectre.fit(X, y, weights=weights),
    "batches": lambda X, y, weights: spectre.fit([(X, weights, y)]),
    "module": lambda X, y, weights: fit_module(X, y, weights=weights),
    "path": lambda X, y, weights: spectre.fit_path(X, y, weights=weights),
    "cv": lambda X, y, weights: spectre.cross_validate(X, y, weights=weights),
    "score": lambda X_test, y, weights: spectre.fit(X, Y).score(X_test, y, weights),
}
UNIT_WEIGHTS = np.ones(20)
INVALID_DATA_CASES = [
    (replace_entry(X, (3, 2), np.nan), Y, None, r"X .*NaN at X\[3, 2\]"),
    (np.asfortranarray(replace_entry(X, (0, 1), -np.inf)), Y, None, r"X .*infinite.*X\[0, 1\]"),
    (replace_entry(X, (3, 2), np.nan), Y, replace_entry(UNIT_WEIGHTS, 3, 0), r"NaN at X\[3, 2\]"),
    (
        scipy.sparse.csr_array(replace_entry(X, (3, 2), np.nan)),
        Y,
        replace_entry(UNIT_WEIGHTS, 3, 0),
        r"NaN at X\[3, 2\]",
    ),
    (torch.tensor(replace_entry(X, (3, 2), np.inf)).to_sparse(), Y, None, r"infinite.*X\[3, 2\]"),
    (scipy.sparse.csr_array(X * 1j), Y, None, "must be real"),
    (scipy.sparse.csr_array(X), Y[:-1], None, "X has 20 rows, but y has 19"),
    (X, replace_entry(Y, 7, np.nan), None, r"y .*NaN at y\[7"),
    (X, replace_entry(Y, 7, np.inf), None, r"y .*infinite.*y\[7"),
    (X, Y, replace_entry(UNIT_WEIGHTS, 5, np.nan), r"NaN at weights\[5\]"),
    (X, Y, replace_entry(UNIT_WEIGHTS, 5, -1), r"negative.*weights\[5\]"),
    (X, Y, 0 * UNIT_WEIGHTS, "weights are all zero"),
    (X, Y[:-1], None, "X has 20 rows, but y has 19"),
    (X, Y, UNIT_WEIGHTS[:-1], "X has 20 rows, but weights has 19"),
    (X, Y, np.ones((20, 2)), r"weights must have shape \(n,\)"),
    (X[:0], Y[:0], None, "no rows"),
    (X[:, :0], Y, None, "no columns"),
    (X[:, 0], Y, None, "reshape"),
    (X, Y[:, None, None], None, "y must have shape"),
    (replace_entry(X, (1, 1), 2j, complex), Y, None, r"complex: X\[1, 1\]"),
    (replace_entry(X, (2, 3), "n/a", object), Y, None, r"X\[2, 3\].* is text"),
    (replace_entry(X, (2, 3), "n/a", object).tolist(), Y, None, r"X\[2, 3\].* is text"),
    (X, Y.astype(str), None, r"y\[0\] is text"),
    (X, replace_entry(Y, 4, None, object), None, r"y\[4\] is None"),
    (np.ma.masked_invalid(replace_entry(X, (3, 2), np.nan)), Y, None, r"masked value at X\[3, 2\]"),
]


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.parametrize(
    ("X", "y", "weights", "message"),
    INVALID_DATA_CASES,
    ids=[case[3] for case in INVALID_DATA_CASES],
)
def test_entry_points_reject_invalid_data(entry_point, X, y, weights, message):
    with pytest.raises(ValueError, match=message):
        ENTRY_POINTS[entry_point](X, y, weights)


@pytest.mark.parametrize(
    ("option", "value", "error_type"),
    [
        ("alpha", -1, ValueError),
        ("alpha", np.nan, ValueError),
        ("alpha", np.inf, ValueError),
        ("alpha", True, TypeError),
        ("alpha", "1", TypeError),
        ("l1_ratio", 1.5, ValueError),
        ("l1_ratio", None, TypeError),
        ("tol", -1e-6, ValueError),
        ("tol", np.nan, ValueError),
        ("intercept", "no", TypeError),
    ],
)
def test_fit_rejects_invalid_option_by_name(option, value, error_type):
    with pytest.raises(error_type, match=option):
        spectre.fit(X, Y, **{option: value})


@pytest.mark.parametrize(("scale", "magnitude"), [(1e200, "large"), (1e-200, "small")])
def test_fit_rejects_values_whose_squares_overflow_or_underflow(scale, magnitude):
    with pytest.raises(ValueError, match=f"column 1 of X are too {magnitude}"):
        spectre.fit(X * [1, scale, 1, 1], Y)
    with pytest.raises(ValueError, match=f"of y are too {magnitude}"):
        spectre.fit(X, Y * scale)


def test_fit_rejects_invalid_batches():
    with pytest.raises(ValueError, match="target is missing"):
        spectre.fit(X)
    with pytest.raises(ValueError, match=r"batch 1: It has 3 columns .* first had 4"):
        spectre.fit([(X, Y), (X[:, :3], Y)])
    with pytest.raises(TypeError, match=r"must be \(X, target\)"):
        spectre.fit([{"X": X, "y": Y}])
    with pytest.raises(ValueError, match="weights go in each batch"):
        spectre.fit([(X, Y)], weights=UNIT_WEIGHTS)


def test_predict_rejects_wrong_feature_count_and_nan():
    fit = spectre.fit(X, Y, alpha=1e6)
    with pytest.raises(ValueError, match="3 columns, but the fit has 4"):
        fit.predict(X[:, :3])
    with pytest.raises(ValueError, match=r"NaN at X\[3, 2\]"):
        fit.predict(replace_entry(X, (3, 2), np.nan))


def test_memory_error_suggests_a_remedy():
    X, y = np.random.default_rng(0).random((20, 10**6), np.float32), np.arange(20)
    with pytest.raises(MemoryError, match="pass fewer columns"):
        spectre.Moments().update(X, y)
    with pytest.raises(MemoryError, match="larger alpha or l1_ratio"):
        spectre.fit([(X, y)] * 2, l1_ratio=0)
