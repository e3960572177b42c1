"""The layer container that `Parametric.model` holds."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

type ModelType = nn.Module | Sequence[Any] | Mapping[str, Any]
"""The type of `model`: a module, or nested lists and dicts of modules."""


class LayerContainer(nn.Sequential):
    """An `nn.Sequential` that can also be indexed by the keys of the user's dict.

    Layers are registered by position, so `state_dict` keys do not depend on the user's keys.
    """

    entries: Mapping[Any, Any] = {}

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice) and index in self.entries:
            return self.entries[index]
        if isinstance(index, str):
            raise KeyError(f"model has no key {index!r}; its keys are {list(self.entries)}.")
        return super().__getitem__(index)


def get_entries(model: Any) -> dict[Any, Any]:
    """Return the items of a dict or `nn.ModuleDict`, or an empty dict for other models."""
    if isinstance(model, LayerContainer):
        return dict(model.entries)
    return dict(model.items()) if isinstance(model, Mapping | nn.ModuleDict) else {}


def get_items(model: Any) -> list[Any] | None:
    """Return the contents of a list, dict or torch container, or None for other modules."""
    if isinstance(model, Mapping | nn.ModuleDict):
        return list(model.values())
    if isinstance(model, list | tuple | nn.Sequential | nn.ModuleList):
        return list(model)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must consist of torch modules, not {type(model).__name__}.")
    return None


def build_container(model: ModelType, layers: list[nn.Module] | None = None) -> LayerContainer:
    """Build a container with the keys of `model`. `layers` defaults to the items of `model`."""
    if layers is None:
        items = get_items(model)
        layers = [
            item if isinstance(item, nn.Module) else build_container(item)
            for item in ([model] if items is None else items)
        ]
    container = LayerContainer(*layers)
    container.entries = get_entries(model)
    return container
