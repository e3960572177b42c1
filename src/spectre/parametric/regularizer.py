"""The penalty options of a module, shared by its exact solve and its differentiable `loss`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from spectre.autograd.group_norms import compute_group_norms
from spectre.data.sources import DataSource, FoldSplit
from spectre.inputs.options import Settings
from spectre.inputs.quadratic_models import build_validated_model
from spectre.inputs.rows import ValidatedRows
from spectre.penalties.base import Penalty
from spectre.penalties.bounds import expand_bounds
from spectre.runtime.types import FloatArray


class _PenaltyTensors(NamedTuple):
    """The fields of `NormTerms` at `l1_ratio=1`, the L2 weights at 0, and the bounds; all (in,)."""

    l1_weights: Tensor
    norm_scales: Tensor
    l2_weights: Tensor
    lower: Tensor
    upper: Tensor
    labels: Tensor | None
    """None for the elastic net."""


class Regularizer:
    """The validated options of the penalty, other than `alpha` and `l1_ratio`."""

    def __init__(self, layer: nn.Linear, **options: Any) -> None:
        self._feature_count, self._output_count = layer.in_features, layer.out_features
        settings = Settings.from_options(options)
        self.settings = settings.broadcast_to_features(layer.in_features)
        self.options = {name: getattr(self.settings, name) for name in options}
        self.feature_std: FloatArray | None = None
        """With `standardize`, the standard deviations of the last training data, (in,)."""
        self._cache: tuple[Any, Any, _PenaltyTensors] | None = None

    def to_arguments(self) -> dict[str, Any]:
        """Return the options as built-in types.

        A checkpoint's certificate hashes them, so the group options appear only if they are set.
        """
        arguments = {
            name: value.tolist() if isinstance(value, np.ndarray) else value
            for name, value in self.options.items()
            if name not in ("feature_groups", "within_group_ratio") or value
        }
        if groups := self.settings.feature_groups:
            arguments["feature_groups"] = groups.to_labels()
        return arguments

    def update_feature_std(self, source: DataSource) -> None:
        if self.settings.standardize:
            self.feature_std = source.run_task(
                lambda: source.build_model(FoldSplit(), True).feature_std
            )

    def compute_value(
        self, weight: Tensor, l1_ratio: float, get_rows: Callable[[], ValidatedRows]
    ) -> Tensor:
        """Compute the penalty at `alpha = 1`, ignoring the bounds.

        While `feature_std` is unknown, `standardize` estimates it from `get_rows()`.
        """
        feature_std = self.feature_std
        if self.settings.standardize and feature_std is None:
            feature_std = build_validated_model(get_rows(), True).feature_std
        tensors = self._get_tensors(weight, feature_std)
        l1_term = (tensors.l1_weights * weight.abs()).sum()
        if tensors.labels is not None:
            values = tensors.norm_scales * weight
            norms = compute_group_norms(values, tensors.labels, self.settings.joint)
            l1_term = l1_term + norms.sum().to(l1_term)
        return (
            l1_ratio * l1_term + (1 - l1_ratio) / 2 * (tensors.l2_weights * weight * weight).sum()
        )

    def build_penalty(self, l1_ratio: float, feature_std: FloatArray | None) -> Penalty:
        """Build the solver's penalty at `alpha = 1`."""
        return self.settings.build_penalty(
            l1_ratio, feature_std, self._feature_count, self._output_count
        )

    def clip_to_bounds(self, weight: Tensor) -> None:
        """Clip `weight` to its bounds, in place."""
        settings = self.settings
        options = settings.lower, settings.upper, settings.penalty_factor
        has_bounds = settings.standardize or any(option is not None for option in options)
        if not (has_bounds and weight.requires_grad):
            return
        tensors = self._get_tensors(weight, self.feature_std)
        with torch.no_grad():
            # Any in-place write invalidates the graphs of steps whose backward pass is pending.
            if ((weight < tensors.lower) | (weight > tensors.upper)).any():
                weight.clamp_(tensors.lower, tensors.upper)

    def _get_tensors(self, weight: Tensor, feature_std: FloatArray | None) -> _PenaltyTensors:
        """Return the penalty with the device and the dtype of `weight`."""
        tensor_spec = weight.device, weight.dtype
        if self._cache is not None:
            cached_spec, cached_std, tensors = self._cache
            if cached_spec == tensor_spec and cached_std is feature_std:
                return tensors
        # At `l1_ratio=0.5`, each weight is exactly half of its factor.
        penalty = self.build_penalty(0.5, feature_std)
        l1_weights, norm_scales, labels = penalty.split_l1_term()
        weights = 2 * np.array([l1_weights, norm_scales, penalty.l2_weights])
        array = np.vstack([weights, expand_bounds(penalty.bounds, self._feature_count).T])
        with torch.inference_mode(False):
            label_tensor = (
                None if penalty.is_separable else torch.tensor(labels, device=weight.device)
            )
            rows: Any = torch.tensor(array).to(*tensor_spec)
            tensors = _PenaltyTensors(*rows, labels=label_tensor)  # type: ignore[misc]
        self._cache = tensor_spec, feature_std, tensors
        return tensors
