"""The memory of an accelerator, and copies to it from the host."""

import sys
from collections import deque
from contextlib import ContextDecorator
from typing import Any

import numpy as np
lazy import torch

# The memory that a solve needs on the device besides the data, in bytes.
_WORKSPACE_BYTES = 2**32
# The host may stage this many blocks ahead of the device's work.
_MAX_PENDING_COUNT = 2


def get_free_bytes(device: str) -> float:
    """Return the memory that data may take on `device`, which leaves room for a solve."""
    if torch.device(device).type != "cuda":
        return np.inf
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    free_bytes += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return max(free_bytes - min(_WORKSPACE_BYTES, total_bytes / 4), 0.0)


class Uploader:
    """Copies arrays through pinned memory on its own stream, so that they overlap other work."""

    def __init__(self, device: str) -> None:
        self._device = torch.device(device)
        self._stream: Any = None
        self._events: deque[Any] = deque()

    def upload_array(self, values: Any) -> Any:
        """Return a tensor for the current stream. `values` may be overwritten once this returns."""
        is_cuda, dtype = self._device.type == "cuda", values.dtype
        if dtype.kind == "b" or dtype == np.uint8:
            tensor_dtype = torch.uint8
        else:
            tensor_dtype = torch.float32 if np.can_cast(dtype, np.float32) else torch.float64
        staged = torch.empty(values.shape, dtype=tensor_dtype, device="cpu", pin_memory=is_cuda)
        np.copyto(staged.numpy(), values, casting="unsafe")
        return self._copy_on_side_stream(staged) if is_cuda else staged

    def _copy_on_side_stream(self, staged: Any) -> Any:
        current = torch.cuda.current_stream(self._device)
        self._stream = self._stream or torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]
        self._events.append(current.record_event())
        if len(self._events) > _MAX_PENDING_COUNT:
            self._events.popleft().synchronize()
        with torch.cuda.stream(self._stream):
            tensor = staged.to(self._device, non_blocking=True)
        current.wait_stream(self._stream)
        tensor.record_stream(current)
        return tensor


class DeviceMemoryGuard(ContextDecorator):
    """Converts torch's error for a full device to a MemoryError that names the remedies."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error and "torch" in sys.modules and isinstance(error, torch.OutOfMemoryError):
            raise MemoryError(
                "The GPU ran out of memory. Free other tensors; or pass X as a NumPy array or as "
                'batches with device="cuda", which streams what does not fit; or use '
                f'device="cpu". torch reports: {str(error).partition(" GPU ")[0]}'
            ) from error
