"""Conversion of array input."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import spectre


@pytest.mark.parametrize("dtype", ["int8", "float16", ">f4"])
@pytest.mark.parametrize("shape", [(30_000, 200), (100, 60_000)])
def test_fit_does_not_copy_memory_mapped_array_of_any_dtype(tmp_path, dtype, shape):
    X = np.random.default_rng(0).integers(0, 3, shape).astype(np.float32)
    y = X[:, :5].sum(axis=1) + np.sin(np.arange(len(X)))
    np.save(tmp_path / "X.npy", X.astype(dtype))
    mapped_X = np.load(tmp_path / "X.npy", mmap_mode="r")
    expected = spectre.cross_validate(X, y, [0.3, 0.2], l1_ratio=1, tol=1e-12)
    cv = spectre.cross_validate(mapped_X, y, [0.3, 0.2], l1_ratio=1, tol=1e-12)
    assert_allclose(cv.predictions, expected.predictions, atol=1e-6)
    assert spectre.cross_validate([(mapped_X[:99, :9], y[:99])]).best.converged
    tracemalloc.start()
    spectre.fit(mapped_X, y, 0.3, l1_ratio=1).predict(mapped_X)
    assert tracemalloc.get_traced_memory()[1] < 0.6 * X.nbytes
    tracemalloc.stop()
