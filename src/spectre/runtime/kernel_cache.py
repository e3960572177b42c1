"""The disk cache of compiled kernels. It uses numba's private API.

numba's own cache checks only the file that defines a kernel, raises on a full disk or a damaged
file, and after a failed write can pair its index with the machine code of another signature. This
one has no index: each file carries a checksum of its contents and of the kernel's dependencies.
"""

import contextlib
import hashlib
import pickle
import sys
from functools import cached_property
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite.binding import ffi  # type: ignore[import-untyped]
from numba.core import serialize, sigutils
from numba.core.caching import CompileResultCacheImpl, NullCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys

from spectre.runtime.atomic_write import open_atomic
from spectre.runtime.kernel_digest import compute_kernel_digest

_CHECKSUM_SIZE = hashlib.sha256().digest_size


def enable_disk_cache(dispatcher: Any) -> None:
    """Make a numba `dispatcher` load and save its machine code."""
    dispatcher._cache = _KernelCache(dispatcher)


class _KernelCache(NullCache):  # type: ignore[misc]
    """One file for each signature and CPU. A missing, stale or damaged file is a cache miss."""

    def __init__(self, dispatcher: Any) -> None:
        self._dispatcher = dispatcher

    @cached_property
    def _serializer(self) -> Any:
        """Return numba's serializer, or None if no cache directory is writable."""
        with contextlib.suppress(RuntimeError):
            return CompileResultCacheImpl(self._dispatcher.py_func)
        return None

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        if self._serializer is None:
            return None
        try:
            contents = self._get_path(signature).read_bytes()
        except OSError:
            return None
        checksum, payload = contents[:_CHECKSUM_SIZE], contents[_CHECKSUM_SIZE:]
        if checksum != self._compute_checksum(signature, payload):
            return None
        # numba's cache calls `refresh`, which also imports the implementations for compiling.
        rtsys.initialize(target_context)
        try:
            reduced_result = pickle.loads(payload)
        except ImportError, AttributeError:  # It names a class that has moved.
            return None
        return self._serializer.rebuild(target_context, reduced_result)

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        if self._serializer is None or not self._serializer.check_cachable(compile_result):
            return
        payload = serialize.dumps(self._serializer.reduce(compile_result))
        with contextlib.suppress(OSError):  # The next process compiles again.
            self._serializer.locator.ensure_cache_path()
            with open_atomic(self._get_path(signature)) as stream:
                stream.write(self._compute_checksum(signature, payload) + payload)

    def _get_path(self, signature: Any) -> Path:
        function = self._dispatcher.py_func
        variant = repr((signature, self._dispatcher.targetctx.codegen().magic_tuple()))
        name_parts = (
            function.__module__.rpartition(".")[2],
            function.__name__,
            hashlib.sha256(variant.encode()).hexdigest()[:16],
            f"{sys.implementation.cache_tag}{getattr(sys, 'abiflags', '')}",
            "nbc",
        )
        return Path(self._serializer.locator.get_cache_path(), ".".join(name_parts))

    def _compute_checksum(self, signature: Any, payload: bytes) -> bytes:
        argument_types, _ = sigutils.normalize_signature(signature)
        toolchain = repr((numba.__version__, np.__version__, numba.config.BOUNDSCHECK)).encode()
        dependencies = compute_kernel_digest(self._dispatcher, tuple(argument_types))
        return hashlib.sha256(toolchain + dependencies + payload).digest()


def acquire_compiler_locks() -> None:
    """Wait until no other thread loads or compiles a kernel, and block new compilations."""
    global_compiler_lock.acquire()
    ffi.lib._lock.__enter__()


def release_compiler_locks() -> None:
    ffi.lib._lock.__exit__()
    global_compiler_lock.release()
