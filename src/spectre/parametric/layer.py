"""Extraction and serialization of the linear layer, and assignment of a solution to it."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
from torch import nn

from spectre.inputs.arrays import to_real_array
from spectre.parametric.container import LayerContainer, build_container, get_entries, get_items
from spectre.parametric.objective_check import (
    SAMPLE_ROW_COUNT,
    generate_probe,
    use_probe_parameters,
)
from spectre.runtime.types import FloatArray


class LayerDescription(TypedDict):
    """The serialized form of the argument `model`. The keys are part of the checkpoint format."""

    in_features: int
    out_features: int
    bias: bool
    dtype: str
    frozen: list[str]
    index_path: NotRequired[list[str | None]]
    """The dict keys that lead to the layer; None denotes a sequence of one item."""


def build_linear_container(model: Any) -> LayerContainer:
    """Build a container of the single linear layer in `model`, or from a `LayerDescription`."""
    if isinstance(model, Mapping) and isinstance(model.get("in_features"), int):
        model = _build_described_model(model)
    wrappers: list[nn.Module] = []
    layers = _find_layers(model, wrappers)
    if len(layers) != 1:
        raise ValueError(
            f"model must contain exactly one linear layer, but it has {len(layers)} layers."
        )
    if not isinstance(layer := layers[0], nn.Linear):
        raise ValueError(
            f"model must contain exactly one linear layer, but it has 0: "
            f"{type(layer).__name__} is not an nn.Linear."
        )
    if nn.parameter.is_lazy(layer.weight):
        raise ValueError("model is a lazy layer, so in_features is unknown. Use nn.Linear.")
    for wrapper in wrappers:
        _validate_wrapper(wrapper, layer)
    return build_container(model, layers)


def _find_layers(model: Any, wrappers: list[nn.Module]) -> list[nn.Module]:
    """Return the innermost modules of `model`, and append their parent modules to `wrappers`."""
    if (items := get_items(model)) is None:
        items = list(model.children())
        if isinstance(model, nn.Linear) or not items:
            return [model]
    layers = [layer for item in items for layer in _find_layers(item, wrappers)]
    if isinstance(model, nn.Module) and layers:
        wrappers.append(model)
        if list(model.parameters(recurse=False)):
            layers.append(model)
    return layers


def _validate_wrapper(wrapper: nn.Module, layer: nn.Linear) -> None:
    """Reject a wrapper that changes the output, because only the layer is called and saved."""
    scales = torch.logspace(-2, 2, SAMPLE_ROW_COUNT)[:, None]
    X = (scales * generate_probe(SAMPLE_ROW_COUNT, layer.in_features)).to(layer.weight)
    # A container without a `forward` raises NotImplementedError, and cannot change anything.
    with use_probe_parameters(layer), suppress(NotImplementedError):
        expected, actual = layer(X), wrapper(X)
        tolerance = torch.finfo(X.dtype).eps ** 0.75 * expected.abs().max()
        if not (
            torch.is_tensor(actual)
            and actual.numel() == expected.numel()
            and (actual.reshape(expected.shape) - expected).abs().max() <= tolerance
        ):
            raise ValueError(
                f"model must contain exactly one linear layer, but {type(wrapper).__name__} "
                "changes that layer's input or output. Pass the layer itself. To train on the "
                "changed output, override forward_step and pass exact_finish=False."
            )


def _build_described_model(description: Mapping[str, Any]) -> Any:
    model: Any = nn.Linear(
        description["in_features"],
        description["out_features"],
        bias=description["bias"],
        dtype=getattr(torch, description["dtype"]),
    )
    for name in description["frozen"]:
        model.get_parameter(name).requires_grad_(False)
    for key in reversed(description.get("index_path", [])):
        model = build_container([model]) if key is None else {key: model}
    return model


def describe_layer(container: LayerContainer, layer: nn.Linear) -> LayerDescription:
    """Return the description from which `build_linear_container` rebuilds `container`."""
    description = LayerDescription(
        in_features=int(layer.in_features),
        out_features=int(layer.out_features),
        bias=layer.bias is not None,
        dtype=str(layer.weight.dtype).removeprefix("torch."),
        frozen=[name for name, value in layer.named_parameters() if not value.requires_grad],
    )
    model: Any = container.entries
    while items := get_items(model):
        key = next(iter(get_entries(model)), None)
        description.setdefault("index_path", []).append(key if type(key) is str else None)
        model = items[0]
    return description


def to_float64_array(parameter: torch.Tensor) -> FloatArray:
    return to_real_array("the layer", parameter).astype(np.float64)


def write_solution(
    layer: nn.Linear,
    coef: FloatArray,
    x_mean: FloatArray,
    centered_bias: FloatArray,
    fit_intercept: bool,
) -> tuple[FloatArray, FloatArray]:
    """Round `coef` (out, in) into `layer.weight`, and keep the prediction at `x_mean`.

    That prediction is `centered_bias` (out,). Returns the rounded weight (out, in) and the
    rounding error of the bias (out,), in float64.
    """
    dtype = layer.weight.dtype
    weight = torch.tensor(coef, dtype=dtype)
    rounded_coef = to_float64_array(weight)
    optimal_bias = centered_bias - rounded_coef @ x_mean
    bias = torch.tensor(optimal_bias, dtype=dtype)
    rounded_bias = bias.double().numpy(force=True)
    if not (np.isfinite(rounded_coef).all() and np.isfinite(rounded_bias).all()):
        raise ValueError(
            f"The solution overflows {dtype}. Convert the layer to float64 with .double()."
        )
    with torch.no_grad():
        layer.weight.copy_(weight)
        if not fit_intercept:
            return rounded_coef, np.zeros_like(optimal_bias)
        layer.bias.copy_(bias)
    return rounded_coef, rounded_bias - optimal_bias
