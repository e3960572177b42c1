"""Kernels run by the interpreter, for `NUMBA_DISABLE_JIT=1`, with the arithmetic of compiled code.

In a compiled kernel, division by zero gives infinity or NaN, integers wrap around silently, and a
float literal is a float64 that promotes float32 operands. A Python float raises `ZeroDivisionError`
and does not promote, so literals and arguments are converted to NumPy scalars.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np


def interpret_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function`, with NumPy's error model and no floating-point warnings."""
    code = function.__code__
    function.__code__ = code.replace(co_consts=_convert_value(code.co_consts))

    @wraps(function)
    def run_kernel(*arguments: Any, **keywords: Any) -> Any:
        keywords = {name: _convert_value(value) for name, value in keywords.items()}
        with np.errstate(all="ignore"):
            return function(*_convert_value(arguments), **keywords)

    return run_kernel


def _convert_value(value: Any) -> Any:
    if type(value) is float:
        return np.float64(value)
    if isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)(map(_convert_value, value))
    if isinstance(value, np.ndarray) and value.dtype.names:
        return value.view(np.recarray)  # Kernels access the fields of a record as attributes.
    return value
