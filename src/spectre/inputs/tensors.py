"""Conversion from and to tensors. NumPy input never triggers the import of torch."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from array_api_compat import is_torch_array
lazy import torch

# The accelerator types that support float64. Tensors on any other are copied to the CPU.
FLOAT64_DEVICE_TYPES = {"cuda"}


def require_reverse_mode(*values: Any) -> None:
    """Raise if one of `values` is a tensor whose derivative would be lost with no error.

    Reading a tensor's values discards a forward-mode tangent, and `torch.func` then reports a zero
    derivative. A discarded reverse-mode graph makes `backward` raise instead.
    """
    for value in values:
        if not is_torch_array(value):
            continue
        # Inside a transform, `detach` also wraps a tensor that was created outside it.
        detached = value.detach()
        if torch.func.debug_unwrap(detached) is not detached:
            mode = "torch.func transforms (grad, jacrev, jvp, jacfwd, vmap)"
        elif (
            value.layout == torch.strided
            and torch.autograd.forward_ad.unpack_dual(value).tangent is not None  # type: ignore[no-untyped-call]
        ):
            mode = "forward-mode AD (dual tensors)"
        else:
            continue
        raise NotImplementedError(
            f"Spectre's solvers and results do not support {mode}. Differentiate spectre.fit and "
            "Fit.predict in reverse mode: backward(), torch.autograd.grad or "
            "torch.autograd.functional.jacobian."
        )


def detach_tensor(tensor: Any) -> Any:
    require_reverse_mode(tensor)
    return tensor.detach()


def tensor_to_numpy(tensor: Any) -> Any:
    """Return a NumPy array, which shares the memory of a CPU tensor whose dtype NumPy supports."""
    require_reverse_mode(tensor)
    if tensor.is_floating_point() and tensor.element_size() < 4:
        tensor = tensor.float()
    return tensor.numpy(force=True)


def is_on_device(values: Any) -> bool:
    """Return whether `values` is a dense, real tensor on an accelerator that supports float64."""
    if type(values) is np.ndarray or not is_torch_array(values):
        return False
    return (
        values.device.type in FLOAT64_DEVICE_TYPES
        and "strided" in str(values.layout)
        and not values.is_complex()
    )


def is_accelerator(device: str) -> bool:
    return device.partition(":")[0] in FLOAT64_DEVICE_TYPES


def count_elements(values: Any) -> int:
    """Return the size of an array or tensor, or the stored entries of a sparse matrix."""
    return int(values.numel() if is_torch_array(values) else values.size)


def copy_values(values: Any) -> Any:
    return values.clone() if is_torch_array(values) else values.copy()


def requires_gradient(value: Any) -> bool:
    return getattr(value, "requires_grad", False) is True and sys.modules["torch"].is_grad_enabled()


def move_to_host(values: Any) -> Any:
    return tensor_to_numpy(values) if is_on_device(values) else values


@dataclass(frozen=True)
class ArraySpec:
    """The array type of results: float64 NumPy if `device` is None, otherwise a tensor on it."""

    device: str | None = None
    is_float64: bool = True

    @classmethod
    def from_array(cls, X: Any) -> ArraySpec:
        if not is_torch_array(X):
            return cls()
        return cls(str(X.device), X.dtype == sys.modules["torch"].float64)

    def resolve_device(self) -> ArraySpec:
        """Return this spec, or its CPU equivalent if `device` is unavailable."""
        if self.device in (None, "cpu"):
            return self
        try:
            self(np.zeros(1))
        except AssertionError, RuntimeError:  # AssertionError: torch was built without CUDA.
            return ArraySpec("cpu", self.is_float64)
        return self

    def copy_array(self, values: Any) -> Any:
        """Convert `values` to an array or tensor that shares no memory with them."""
        if self.device is None:
            return values.copy()
        return self(values).clone() if is_torch_array(values) else self(values)

    def __call__(self, values: Any) -> Any:
        """Convert `values` to this array type, possibly without a copy."""
        if self.device is None:
            return values
        if is_torch_array(values):
            return values.to(torch.float64 if self.is_float64 else torch.float32)
        dtype = torch.float32 if values.dtype.kind == "f" and not self.is_float64 else None
        return torch.tensor(values, device=self.device, dtype=dtype)
