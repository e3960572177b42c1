"""Communication between the ranks of a `torch.distributed` process group.

Rank 0, the leader, runs the solver and sends requests that all ranks handle. Only the leader makes
control-flow decisions, so the ranks cannot diverge. An error on any rank is raised on all of them,
so none blocks in a collective.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
lazy import torch
lazy from torch import distributed

from spectre.runtime.types import FloatArray


@dataclass(frozen=True)
class _GatherRequest:
    payload: Any


@dataclass(frozen=True)
class _SumRequest:
    payload: Any
    shape: tuple[int, ...]
    """The shape of the sum, which a rank needs for the all-reduce even if its handler fails."""


@dataclass(frozen=True)
class _Success:
    result: Any


@dataclass(frozen=True)
class _Failure:
    """An exception reduced to a built-in type and a message, which can always be pickled."""

    error_type: type[Exception]
    message: str

    @classmethod
    def from_error(cls, error: BaseException, rank: int) -> _Failure:
        message = f"Rank {rank} failed with {type(error).__name__}: {error}"
        for error_type in (ValueError, TypeError, MemoryError):
            if isinstance(error, error_type):
                return cls(error_type, message)
        return cls(RuntimeError, message)


GROUP_OPTIONS_HELP = (
    "Three names are alike: group is the process group of a distributed fit; groups has an id for "
    "each row, in cross_validate and stability_selection; and feature_groups has a label for each "
    "feature, for the group lasso."
)


class Communicator:
    """The ranks of a process group, or only this process if `group` is None."""

    _handle_request: Callable[[Any], Any]

    def __init__(self, group: Any = None) -> None:
        self._group, self.rank, self.rank_count = group, 0, 1
        self._lock = threading.Lock()
        self._has_failed = False
        if group is not None:
            if not isinstance(group, distributed.ProcessGroup):
                raise TypeError(
                    "group must be a torch.distributed process group that this process is in, such "
                    f"as torch.distributed.group.WORLD, not a {type(group).__name__}. "
                    + GROUP_OPTIONS_HELP
                )
            self.rank, self.rank_count = distributed.get_rank(group), group.size()
            # The current device is per thread, so record the caller's for the worker threads.
            self._device = select_collective_device(group)

    def gather_results[Result](self, task: Callable[[], Result]) -> list[Result]:
        """Return each rank's result of `task`. If it raises on any rank, raise on all."""
        if self.rank_count == 1:
            return [task()]
        with self._send_errors():
            local_result = task()
        results = self._gather_objects(local_result)
        for result in results:
            if isinstance(result, _Failure):
                raise result.error_type(result.message)
        return results

    def synchronize_errors(self) -> AbstractContextManager[None]:
        """Raise on all ranks if a block raises on any. The block must contain no collective."""
        return nullcontext() if self.rank_count == 1 else self._synchronize_rank_errors()

    @contextmanager
    def _synchronize_rank_errors(self) -> Iterator[None]:
        with self._send_errors():
            yield
        self.gather_results(lambda: None)

    @contextmanager
    def _send_errors(self) -> Iterator[None]:
        """Contribute the block's exception, if any, to the other ranks' `gather`."""
        try:
            yield
        except Exception as error:
            self._gather_objects(_Failure.from_error(error, self.rank))
            raise

    def run_on_leader[Result](
        self, task: Callable[[], Result], handle_request: Callable[[Any], Any]
    ) -> Result:
        """Run `task` on rank 0, and return its result on all ranks.

        `task` may call `request_gather` and `request_sum`, which run `handle_request` on all ranks.
        """
        self._handle_request, self._has_failed = handle_request, False
        if self.rank != 0:
            return self._serve_requests()  # type: ignore[no-any-return]
        try:
            result = task()
        except BaseException as error:
            if not self._has_failed:
                self._broadcast_message(_Failure.from_error(error, self.rank))
            raise
        self._broadcast_message(_Success(result))
        return result

    def request_gather(self, payload: Any) -> Any:
        """Return the list of each rank's `handle_request(payload)`."""
        return self._send_request(_GatherRequest(payload))

    def request_sum(self, payload: Any, shape: tuple[int, ...]) -> Any:
        """Return the sum over ranks of `handle_request(payload)`, an array of the given `shape`."""
        return self._send_request(_SumRequest(payload, shape))

    def _send_request(self, request: _GatherRequest | _SumRequest) -> Any:
        with self._lock:
            if self._has_failed:
                raise RuntimeError("A request to the ranks has failed on another thread.")
            self._has_failed = True  # After an exception, the other ranks no longer serve requests.
            result = self._execute_request(self._broadcast_message(request))
            self._has_failed = False
            return result

    def _serve_requests(self) -> Any:
        """Execute the leader's requests until it sends the outcome of its task."""
        while True:
            match self._broadcast_message(None):
                case _Success(result):
                    return result
                case _Failure(error_type, message):
                    raise error_type(message)
                case request:
                    self._execute_request(request)

    def _execute_request(self, request: _GatherRequest | _SumRequest) -> Any:
        if isinstance(request, _GatherRequest):
            return self.gather_results(lambda: self._handle_request(request.payload))
        return self._reduce_sum(request)

    def _reduce_sum(self, request: _SumRequest) -> FloatArray:
        # An extra last element counts the failed ranks, so success takes a single collective.
        local_error = None
        try:
            buffer = np.append(self._handle_request(request.payload), 0.0)
        except Exception as error:
            local_error, buffer = error, np.zeros(prod(request.shape) + 1)
            buffer[-1] = 1.0
        with self._select_device():
            tensor = torch.from_numpy(buffer).to(self._device)
            distributed.all_reduce(tensor, group=self._group)
            total: FloatArray = tensor.numpy(force=True)
        if total[-1]:
            with self.synchronize_errors():
                if local_error is not None:
                    raise local_error
        return total[:-1].reshape(request.shape)

    def _gather_objects(self, local_object: Any) -> list[Any]:
        objects: list[Any] = [None] * self.rank_count
        with self._select_device():
            distributed.all_gather_object(objects, local_object, self._group)
        return objects

    def _broadcast_message(self, message: Any) -> Any:
        objects, source_rank = [message], distributed.get_global_rank(self._group, 0)
        with self._select_device():
            distributed.broadcast_object_list(objects, source_rank, self._group)
        return objects[0]

    def _select_device(self) -> AbstractContextManager[Any]:
        """Make the group's device current: torch serializes objects to the current device."""
        if self._device.type == "cpu":
            return nullcontext()
        return torch.get_device_module(self._device).device(self._device)  # type: ignore[no-any-return]


def select_collective_device(group: Any) -> torch.device:
    """Return the CPU if `group` has a backend for it, else its bound or the current accelerator.

    `get_backend` cannot tell: it returns "undefined" for a group created without a backend name.
    """
    backend_config = distributed.get_backend_config(group)  # Such as "cpu:gloo,cuda:nccl".
    device_types = [pair.partition(":")[0] for pair in backend_config.split(",")]
    if "cpu" in device_types:
        return torch.device("cpu")
    if group.bound_device_id is not None:
        return torch.device(group.bound_device_id)
    return torch.device(device_types[0], torch.get_device_module(device_types[0]).current_device())
