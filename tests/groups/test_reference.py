"""Fits on raw real data match those of adelie and skglm on the standardized data."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import spectre
from tests.groups.write_reference import CASES, REFERENCE_FILE, load_case
from tests.oracle import require_data_file

REFERENCE = json.loads(REFERENCE_FILE.read_text())
ALPHAS = {(name, family, str(ratio)): alphas for name, family, ratio, alphas in CASES}


@pytest.mark.parametrize("key", REFERENCE)
def test_coefficients_and_support_match_peer(key):
    _, name, family, ratio = key.split()
    require_data_file(f"{name}.npz")
    X, y, labels = load_case(name, family)
    options = {"family": family, "feature_groups": labels, "within_group_ratio": float(ratio)}
    alphas, expected = ALPHAS[name, family, ratio], np.array(REFERENCE[key])
    path = spectre.fit_path(X, y, alphas, l1_ratio=1, standardize=True, tol=1e-12, **options)
    assert_allclose(path.coef * X.std(axis=0), expected, atol=2e-6)
    assert_array_equal(path.coef != 0, expected != 0)
    assert 0 < len(path[0].selected_groups) <= labels.max()
