"""Validation, construction and serialization of optimizers and learning-rate schedulers."""

import inspect
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from spectre.inputs import scalars

# Checkpoint keys of the placeholders for a third-party class and for code, such as a lambda.
_CLASS_KEY, _NOT_SAVED_KEY = "class", "not saved"

type ClassReference = dict[str, str]
"""`{"class": qualified_name}`, the serialized form of a third-party class."""


class ComponentConfig:
    """An optimizer or scheduler, configured by the arguments `<name>_fn` and `<name>_kwargs`.

    `factory` is a callable, a `ClassReference`, or the name of a `base_class` in `namespace`.
    """

    def __init__(
        self, name: str, namespace: ModuleType, base_class: type, factory: Any, kwargs: Any
    ) -> None:
        self._name, self._base_class = name, base_class
        self._torch_classes = {
            key: value
            for key, value in vars(namespace).items()
            if isinstance(value, type) and issubclass(value, base_class) and value is not base_class
            if not key.startswith("_")
        }
        if isinstance(factory, str):
            class_name = scalars.validate_choice(f"{name}_fn", factory, self._torch_classes)
            factory = self._torch_classes[class_name]
        elif not (callable(factory) or (isinstance(factory, dict) and _CLASS_KEY in factory)):
            raise TypeError(
                f"{name}_fn must be a name from {namespace.__name__} or a class, not {factory!r}."
            )
        self._factory = factory
        self._kwargs = to_builtin_types(validate_kwargs(f"{name}_kwargs", kwargs))

    def build_instance(self, first_argument: Any) -> Any:
        """Build the optimizer from the parameters, or the scheduler from the optimizer."""
        factory = self._factory
        if isinstance(factory, dict):
            factory = self._find_imported_class(factory[_CLASS_KEY])
        for key, value in self._kwargs.items():
            if isinstance(value, dict) and _NOT_SAVED_KEY in value:
                raise ValueError(
                    f"The checkpoint omits {key!r}, because a {value[_NOT_SAVED_KEY]} cannot be "
                    f"saved. To resume training, pass {self._name}_kwargs to load_from_checkpoint."
                )
        return factory(first_argument, **self._kwargs)

    def _find_imported_class(self, qualified_name: str) -> type:
        """Look up a class without importing it, so that a checkpoint cannot trigger imports."""
        for subclass in reversed(list(_iterate_subclasses(self._base_class))):
            if _get_qualified_name(subclass) == qualified_name:
                return subclass
        raise ValueError(
            f"The checkpoint's {self._name} is {qualified_name}. To resume training, import it, "
            f"or pass {self._name}_fn to load_from_checkpoint."
        )

    def get_option(self, name: str) -> Any:
        """Return the keyword argument `name`, else the factory's default for it, else None."""
        if name in self._kwargs or not callable(self._factory):
            return self._kwargs.get(name)
        parameter = inspect.signature(self._factory).parameters.get(name)
        if parameter is None or parameter.default is parameter.empty:
            return None
        return parameter.default

    def set_option(self, name: str, value: Any) -> None:
        self._kwargs[name] = to_builtin_types(value)

    def to_arguments(self) -> dict[str, Any]:
        """Return `<name>_fn` and `<name>_kwargs` in a form that `weights_only=True` can load."""
        factory = self._factory
        if factory in self._torch_classes.values():
            factory = factory.__name__
        elif not isinstance(factory, dict):
            factory = {_CLASS_KEY: _get_qualified_name(factory)}
        kwargs = {
            key: value if _is_serializable(value) else {_NOT_SAVED_KEY: type(value).__name__}
            for key, value in self._kwargs.items()
        }
        return {f"{self._name}_fn": factory, f"{self._name}_kwargs": kwargs}


def validate_kwargs(name: str, kwargs: Any) -> dict[str, Any]:
    """Return a copy of the mapping `kwargs`, or an empty dict for None."""
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"{name} must be a dict, not {type(kwargs).__name__}.")
    return dict(kwargs or {})


def to_builtin_types(value: Any) -> Any:
    """Recursively convert NumPy scalars to Python scalars, and arrays and ranges to lists."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if type(value) is dict:
        return {to_builtin_types(key): to_builtin_types(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(to_builtin_types, value))
    return list(value) if isinstance(value, range) else value


def _is_serializable(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_serializable, value.items() if isinstance(value, dict) else value))
    return value is None or type(value) in (bool, int, float, str, Tensor)


def _get_qualified_name(factory: Any) -> str:
    return f"{factory.__module__}.{getattr(factory, '__qualname__', type(factory).__name__)}"


def _iterate_subclasses(base_class: Any) -> Iterator[type]:
    for subclass in base_class.__subclasses__():
        yield subclass
        yield from _iterate_subclasses(subclass)
