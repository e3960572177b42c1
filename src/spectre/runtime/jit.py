"""Decorators that compile kernels with numba, and the notice of a compilation."""

import sys
from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from numba.core import event
from numba.extending import register_jitable

from spectre.runtime.deferred_codegen import DeferredCompiler
from spectre.runtime.interpreted_kernel import interpret_kernel
from spectre.runtime.kernel_cache import enable_disk_cache

# numba specializes a function for each integer literal that it is passed, but not for these.
ZERO, ONE = cast(int, np.int64(0)), cast(int, np.int64(1))

_OPTIONS = {
    "nogil": True,
    "error_model": "numpy",
    # Enough to vectorize sums. Full fastmath would assume that no value is NaN or infinite.
    "fastmath": {"reassoc", "contract"},
    "no_cfunc_wrapper": True,
}
_INNER_OPTIONS = {"no_cpython_wrapper": True, "pipeline_class": DeferredCompiler}


def _compile_function(function: Callable[..., Any], use_cache: bool, **options: Any) -> Any:
    if numba.config.DISABLE_JIT:
        return interpret_kernel(function)
    dispatcher = numba.njit(**_OPTIONS | options)(function)
    if use_cache:
        enable_disk_cache(dispatcher)
    return dispatcher


def kernel[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    """Compile `function` on its first call, and cache the machine code for later processes."""
    return cast(Function, _compile_function(function, use_cache=True, **options))


def ordered_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a `kernel` that sums in source order, for loops where vector gathers are slower."""
    return kernel(function, fastmath={"contract"})


def inner_kernel[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    """Compile a function that only kernels call, and that creates and returns no array.

    It counts no references to its arguments, which would cost more than a short loop does.
    """
    options = _INNER_OPTIONS | {"_nrt": False} | options
    return cast(Function, _compile_function(function, use_cache=False, **options))


def allocating_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile an `inner_kernel` that allocates or returns an array, or receives a new one."""
    return inner_kernel(function, _nrt=True)


def inline_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a scalar `inner_kernel` that is inlined into vectorized loops, in source order."""
    return inner_kernel(function, forceinline=True, fastmath={"contract"})


def shared_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Let kernels call `function`. Python callers run it uncompiled, on scalars or arrays."""
    return cast(Function, register_jitable(**_OPTIONS | _INNER_OPTIONS)(function))


class _CompilationNotifier(event.Listener):  # type: ignore[misc]
    """Prints one notice when numba starts to compile the first of our kernels."""

    has_notified = False

    def on_start(self, start_event: Any) -> None:
        module_name = start_event.data["dispatcher"].py_func.__module__ or ""
        if module_name.startswith("spectre.") and not self.has_notified:
            self.has_notified = True
            print("spectre: compiling kernels for this machine (10 to 20 seconds)", file=sys.stderr)

    def on_end(self, end_event: Any) -> None:
        pass


event.register("numba:compile", _CompilationNotifier())
