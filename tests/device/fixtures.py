"""Fixtures that run the accelerator's code on CPU tensors and, if available, on CUDA tensors."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from spectre.matrix.device_storage import DenseStorage, SparseStorage
from spectre.solver.least_squares_problem import LeastSquaresProblem
from spectre.solver.likelihood.problem import LikelihoodProblem
from tests.recording import record_calls

GPU_MARKS = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA is not available"),
]
_HOST_READS = {"numpy", "item", "tolist", "__bool__", "__int__", "__float__", "__index__"}
_SHAPE_READS = {"nonzero", "unique"}  # The host waits for the size of their results.
_FACTORIES = {"arange", "empty", "eye", "full", "ones", "sparse_coo_tensor", "tensor", "zeros"}


def force_device(monkeypatch, device_type):
    """Treat `device_type` as an accelerator, for problems of any size."""
    monkeypatch.setattr("spectre.inputs.tensors.FLOAT64_DEVICE_TYPES", {device_type})
    monkeypatch.setattr("spectre.inputs.placement._MIN_DEVICE_COST", 0)
    monkeypatch.setattr("spectre.solver.dispatch._MAX_HOST_COST", 0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=GPU_MARKS)])
def device(request, monkeypatch):
    """Yield the name of a device, and check that the test stored rows on it."""
    force_device(monkeypatch, request.param)
    monkeypatch.setattr("spectre.matrix.device._BLOCK_SIZE", 3000)
    monkeypatch.setattr("spectre.matrix.device_storage._BLOCK_SIZE", 8000)
    calls = [record_calls(monkeypatch, cls, "__init__") for cls in (DenseStorage, SparseStorage)]
    torch.set_float32_matmul_precision("high")  # Enabling TF32 must not affect the results.
    yield request.param
    assert torch.get_float32_matmul_precision() == "high"
    torch.set_float32_matmul_precision("highest")
    assert any(calls)


@pytest.fixture
def to_device(device):
    return lambda values, dtype=torch.float64: torch.tensor(values).to(device, dtype)


@pytest.fixture
def host_solves(monkeypatch):
    """Return a function that counts the paths that the host's solvers have been given."""
    classes = LeastSquaresProblem, LikelihoodProblem
    calls = [record_calls(monkeypatch, cls, "solve_path") for cls in classes]
    return lambda: sum(map(len, calls))


class DeviceAudit(TorchFunctionMode):
    """Counts device-to-host reads, and rejects what would work only on CPU tensors."""

    def __init__(self):
        super().__init__()
        self.read_counts, self.element_count = Counter(), 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        assert name != "__array__", "NumPy cannot read a CUDA tensor"
        assert name not in _FACTORIES or "device" in kwargs, f"torch.{name} without a device"
        if name not in ("tensor", "new_tensor", "__getitem__"):
            assert not any(isinstance(leaf, np.ndarray) for leaf in tree_leaves((args, kwargs)))
        # Without `force`, `numpy` is a view of a staging buffer on the host.
        if name in _HOST_READS | _SHAPE_READS and (name != "numpy" or kwargs.get("force")):
            self.read_counts[name] += 1
            self.element_count += args[0].numel() if name in _HOST_READS else 1
        return function(*args, **kwargs)
