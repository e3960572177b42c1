"""A digest of everything that numba embeds in a kernel's machine code.

numba freezes the values of globals, and links in the kernels that a kernel calls. The digest
follows these references through the loaded bytecode. It does not depend on files, comments, line
endings, or on code that the kernel cannot reach.
"""

import hashlib
from collections.abc import Iterator
from enum import EnumType
from numbers import Number
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from numba import types
from numba.extending import is_jitted


def compute_kernel_digest(dispatcher: Any, argument_types: tuple[Any, ...]) -> bytes:
    """Return the SHA-256 digest of a kernel's dependencies, for the given numba types."""
    traversal = _DependencyTraversal(dispatcher.py_func.__module__.partition(".")[0])
    tokens = traversal.describe_value((dispatcher, argument_types), ())
    return hashlib.sha256("\n".join(tokens).encode()).digest()


class _DependencyTraversal:
    """A source of string tokens that are equal in two processes if the dependencies are equal."""

    def __init__(self, package_name: str) -> None:
        self._package_name = package_name
        self._function_indices: dict[FunctionType, int] = {}

    def describe_value(self, value: Any, attribute_names: tuple[str, ...]) -> Iterator[str]:
        """Yield tokens for `value`. Of a module, describe only `attribute_names`."""
        yield type(value).__qualname__
        if is_jitted(value):
            yield from self.describe_value(tuple(sorted(value.targetoptions.items())), ())
            yield from self._describe_function(value.py_func)
            return
        match value:
            case Number() | str() | bytes() | np.generic() | np.dtype() | None:
                yield repr(value.item() if isinstance(value, np.generic) else value)
            case np.ndarray():
                yield f"{value.dtype} {value.shape} {value.strides} {value.tobytes().hex()}"
            case tuple():
                yield f"{len(value)} {getattr(value, '_fields', ())}"
                for item in value:
                    yield from self.describe_value(item, attribute_names)
            case set() | frozenset():
                yield repr(sorted(map(repr, value)))
            case CodeType():
                yield f"{value.co_code.hex()} {value.co_names} {value.co_varnames}"
                yield from self.describe_value(value.co_consts, ())
            case ModuleType():
                yield from self._describe_namespace(vars(value), attribute_names)
            case types.BaseTuple():
                # The name of a named tuple's type omits its fields, whose order fixes the layout.
                yield repr(getattr(value, "fields", ()))
                yield from self.describe_value(tuple(value), ())
            case types.Type():
                yield str(value)
            case EnumType():
                yield repr(dict[str, Any](value.__members__))
            case type() if issubclass(value, tuple):
                yield f"{value.__module__}.{value.__qualname__} {getattr(value, '_fields', ())}"
            case FunctionType() if str(value.__module__).partition(".")[0] == self._package_name:
                yield from self._describe_function(value)
            case _:  # A library's function or type, which numba implements by name.
                yield str(getattr(value, "__name__", ""))

    def _describe_function(self, function: FunctionType) -> Iterator[str]:
        if function in self._function_indices:
            yield str(self._function_indices[function])
            return
        self._function_indices[function] = len(self._function_indices)
        yield f"{function.__module__}.{function.__qualname__}"  # Loading imports the module.
        names = tuple(_iterate_names(function.__code__))
        closure = tuple(cell.cell_contents for cell in function.__closure__ or ())
        yield from self.describe_value((function.__code__, function.__defaults__, closure), names)
        yield from self._describe_namespace(function.__globals__, names)

    def _describe_namespace(
        self, namespace: dict[str, Any], names: tuple[str, ...]
    ) -> Iterator[str]:
        for name in names:
            if name in namespace:
                yield name
                # Dropping the name ends the recursion between modules that import each other.
                other_names = tuple(other for other in names if other != name)
                yield from self.describe_value(namespace[name], other_names)


def _iterate_names(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names in `code` and in its nested functions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_names(constant)
