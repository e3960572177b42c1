"""Numerical checks that a module's loss equals the objective that its solver minimizes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import isfinite
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from spectre.inputs.rows import ValidatedRows
from spectre.parametric.batch import DataBatch, to_tensor

# Number of rows on which `loss` is checked before a solve. Larger values slow down small fits.
SAMPLE_ROW_COUNT = 16


class ReferenceLoss(NamedTuple):
    """The solver's objective on one batch, and a round-off tolerance for comparing with it."""

    value: float
    tolerance: float

    def validate_value(self, method_name: str, actual: float) -> None:
        """Raise an error unless `actual`, the result of `method_name`, matches `value`."""
        if isfinite(self.value) and not abs(actual - self.value) <= self.tolerance:
            raise build_unsolvable_error(
                f"{method_name} returned {actual:.9g} on a batch whose elastic-net objective is "
                f"{self.value:.9g}, so an override or a hook changes the loss."
            )


def build_unsolvable_error(reason: str) -> ValueError:
    return ValueError(
        f"No exact solve is possible. {reason} To keep the optimizer's weights instead, "
        "pass exact_finish=False and use a Trainer."
    )


def compute_reference_loss(
    layer: nn.Linear, X: Tensor, compute_data_term: Callable[[Tensor], Tensor], penalty: Tensor
) -> ReferenceLoss:
    """Evaluate `compute_data_term(X Wᵀ + b) + penalty` without calling `layer` or its hooks.

    The tolerance is a first-order bound: the round-off error of each prediction is proportional
    to `|X| |W|ᵀ + |b|`, which exceeds the prediction under cancellation.
    """
    with torch.inference_mode(False), torch.no_grad():
        prediction = linear(X, layer.weight, layer.bias)
        magnitude = linear(
            X.abs(), layer.weight.abs(), None if layer.bias is None else layer.bias.abs()
        )
        with torch.enable_grad():
            data_term = compute_data_term(prediction.requires_grad_())
            (gradient,) = torch.autograd.grad(data_term, prediction)
        value = float(data_term + penalty)
        sensitivity = float((gradient.abs().float() * magnitude).sum())
    eps = torch.finfo(prediction.dtype).eps
    return ReferenceLoss(value, eps**0.75 * abs(value) + 2 * eps * sensitivity)


def sample_rows(rows: ValidatedRows) -> DataBatch | None:
    """Copy the first rows of positive weight, or return None if there are none."""
    indices = np.arange(min(len(rows.y), SAMPLE_ROW_COUNT))
    if rows.weights is not None:
        indices = np.flatnonzero(rows.weights)[:SAMPLE_ROW_COUNT]
    if not len(indices):
        return None
    weights = None if rows.weights is None else rows.weights[indices] / rows.weights[indices].max()
    return DataBatch(
        to_tensor("X", rows.X[indices]),
        None if weights is None else torch.from_numpy(weights),
        to_tensor("target", rows.metadata.restore_output_shape(rows.y[indices])),
    )


def generate_probe(*shape: int) -> Tensor:
    """Return reproducible standard normal values without advancing the global generator."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def generate_probe_batch(feature_count: int, output_count: int) -> DataBatch:
    values = generate_probe(SAMPLE_ROW_COUNT, feature_count + output_count)
    return DataBatch(values[:, :feature_count], None, values[:, feature_count:].squeeze(1))


@contextmanager
def use_probe_parameters(layer: nn.Module) -> Iterator[None]:
    """Temporarily give `layer` random parameters, since zeros would hide most differences."""
    originals = [(parameter, parameter.data) for parameter in layer.parameters()]
    try:
        for parameter, values in originals:
            parameter.data = generate_probe(*values.shape).to(values)
        with torch.no_grad():
            yield
    finally:
        for parameter, values in originals:
            parameter.data = values


@contextmanager
def suppress_logging(module: Any) -> Iterator[None]:
    """Discard the module's `log` calls, which would record probe values or raise."""
    previous_log = vars(module).get("log")
    module.log = lambda *args, **kwargs: None
    try:
        yield
    finally:
        del module.log
        if previous_log is not None:
            module.log = previous_log
