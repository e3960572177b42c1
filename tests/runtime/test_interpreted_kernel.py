import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from spectre.runtime.interpreted_kernel import interpret_kernel

PROGRAM = """
import numpy as np, scipy.sparse, spectre
from tests.oracle import assert_optimal, make_regression

for shape in ((30, 6), (8, 30)):
    X, y = make_regression(*shape)
    X[:, 4] = 1.0
    X = X.astype(np.float32).astype(np.float64)
    for matrix in (X, np.asfortranarray(X), X.astype(np.float32), scipy.sparse.csc_array(X)):
        assert_optimal(spectre.fit(matrix, y, 0.05), X, y, tol=1e-10)
    Y = np.c_[y, X[:, 0] - y]
    assert_optimal(spectre.fit(X, Y, 0.1, joint=True), X, Y, joint=True)
    assert spectre.cross_validate([(X, y)], alphas=3, folds=2).best.converged
"""


def test_fits_are_optimal_with_jit_disabled():
    result = subprocess.run(
        [sys.executable, "-W", "error", "-c", PROGRAM],
        env=os.environ | {"NUMBA_DISABLE_JIT": "1"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (0, "")


def test_interpret_kernel_uses_the_arithmetic_of_compiled_code():
    @interpret_kernel
    def compute_values(zero, single, unsigned):
        return zero / zero, 1.0 / zero, 1e-10 + single, unsigned + unsigned

    invalid, infinite, promoted, wrapped = compute_values(0.0, np.float32(1), np.uint64(2**63))
    assert np.isnan(invalid)
    assert (infinite, float(promoted), wrapped) == (np.inf, 1 + 1e-10, 0)
