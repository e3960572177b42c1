"""The forward pass and the differentiable elastic-net objective of one linear layer."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from spectre.data.batches import flatten_rows
from spectre.inputs import scalars
from spectre.inputs.rows import ValidatedRows
from spectre.parametric import objective_check
from spectre.parametric.base import CHECKPOINT_KEY
from spectre.parametric.batch import diagnose_non_finite, to_tensor
from spectre.parametric.evaluation import RegressionModule
from spectre.parametric.exact_model import ExactModel
from spectre.parametric.regularizer import Regularizer
from spectre.tables.frames import FeatureNames, select_columns_by_name

# A sentinel whose identity distinguishes the default from an explicit 0.5. It is a built-in float
# rather than a subclass, because LightningCLI serializes default values.
DEFAULT_L1_RATIO = float("0.5")


class PenalizedLinear(RegressionModule, ExactModel):
    """The predictions, loss and bounds of a linear layer. A subclass adds the exact solve."""

    loss_fn: Any
    """Twice the data term, as a module that is called like `MSELoss`."""
    feature_names: FeatureNames | None = None
    """Column names of the last fitted table, by which later tables are reordered."""
    _regularizer: Regularizer

    @property
    def alpha(self) -> float:
        """Penalty strength, positive. It can be set."""
        return self._alpha

    @alpha.setter
    def alpha(self, value: float) -> None:
        self._alpha = scalars.validate_positive("alpha", value)

    @property
    def l1_ratio(self) -> float:
        """Fraction of the penalty that is L1, from 0 (ridge) to 1 (lasso). It can be set."""
        return self._l1_ratio

    @l1_ratio.setter
    def l1_ratio(self, value: float) -> None:
        self._l1_ratio = scalars.validate_fraction("l1_ratio", value)
        self._has_default_l1_ratio = value is DEFAULT_L1_RATIO

    @property
    def _layer(self) -> nn.Linear:
        return next(iter(self.model))  # type: ignore[return-value]

    @property
    def weight(self) -> Tensor:
        """Coefficients of the layer, of shape (out_features, in_features)."""
        return self._layer.weight

    @property
    def bias(self) -> Tensor | None:
        """Intercepts of the layer, of shape (out_features,), or None if it has no bias."""
        return self._layer.bias

    def forward_step(self, X: Any) -> Tensor:
        """Compute the differentiable predictions `X @ weight.T + bias`.

        Parameters
        ----------
        X : array-like, sparse matrix or table of shape (n_samples, in_features)
            Input data. Arrays and tensors may have several leading dimensions.

        Returns
        -------
        Tensor of shape (n_samples, out_features)
            Predictions, with the device and dtype of the layer.
        """
        return super().forward_step(self._convert_input(X))

    def _convert_input(self, X: Any) -> Tensor:
        tensor = to_tensor("X", select_columns_by_name(X, self.feature_names))
        self._validate_feature_count(tensor.shape[-1] if tensor.ndim else 0)
        return tensor.to(self.weight)

    def loss(self, X: Any, weights: Any = None, target: Any = None) -> Tensor:
        """Compute the objective: half of `loss_fn` plus the penalty on `weight`.

        Parameters
        ----------
        X : array-like of shape (n_samples, in_features)
            Input data.
        weights : array-like of shape (n_samples,), optional
            Non-negative sample weights.
        target : array-like of shape (n_samples,) or (n_samples, out_features)
            Target values.

        Returns
        -------
        Tensor
            The differentiable scalar objective.
        """
        _validate_target_given(target)
        X, weights, target = flatten_rows(X, weights, target)
        deviance = self.loss_fn({"X": target, "Y": self._predict_matrix(X), "weights": weights})
        penalty = self._compute_penalty(X, weights, target)
        return diagnose_non_finite(deviance / 2 + penalty, X=X, target=target)

    def _compute_penalty(self, X: Any, weights: Any, target: Any) -> Tensor:
        get_rows = partial(ValidatedRows.from_arrays, X, target, weights, self.feature_names)
        return self.alpha * self._regularizer.compute_value(self.weight, self.l1_ratio, get_rows)

    def _create_reference_loss(self) -> nn.Module:
        """Return a new `loss_fn` without the user's hooks and overrides."""
        raise NotImplementedError(f"{type(self).__name__} must define _create_reference_loss.")

    def compute_reference_loss(
        self, X: Any, weights: Any, target: Any
    ) -> objective_check.ReferenceLoss:
        X, weights, target = flatten_rows(X, weights, target)
        loss_fn = self._create_reference_loss()
        return objective_check.compute_reference_loss(
            self._layer,
            self._convert_input(X),
            lambda prediction: loss_fn({"X": target, "Y": prediction, "weights": weights}) / 2,
            self._compute_penalty(X, weights, target),
        )

    def score_step(self, X: Any, weights: Any = None, target: Any = None) -> Tensor:
        """Compute each output's fraction of deviance explained, and average it over the outputs.

        For the squared loss that is R².

        Parameters
        ----------
        X : array-like of shape (n_samples, in_features)
            Input data.
        weights : array-like of shape (n_samples,), optional
            Non-negative sample weights.
        target : array-like of shape (n_samples,) or (n_samples, out_features)
            Target values.

        Returns
        -------
        Tensor
            The differentiable scalar score.
        """
        _validate_target_given(target)
        X, weights, target = flatten_rows(X, weights, target)
        prediction = diagnose_non_finite(self._predict_matrix(X), X=X)
        score: Tensor = (
            self._sum_metrics(target, prediction, weights).errors.compute_scores().mean()
        )
        return score.to(prediction.device, torch.promote_types(prediction.dtype, torch.float32))

    def _predict_matrix(self, X: Any) -> Tensor:
        """Predict for a 2-D `X`. The outputs for a 1-D `X` would be mistaken for rows."""
        prediction: Tensor = self(X)
        if prediction.ndim != 2:
            raise ValueError(f"X must have shape (n, in), not {tuple(np.shape(X))}.")
        return prediction

    def _validate_feature_count(self, feature_count: int) -> None:
        if feature_count != self._layer.in_features:
            raise ValueError(
                f"X has {feature_count} columns, but the layer takes {self._layer.in_features}."
            )

    def training_step(self, batch: Any, batch_idx: int) -> Tensor | None:
        self._regularizer.clip_to_bounds(self.weight)
        return super().training_step(batch, batch_idx)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        self._regularizer.clip_to_bounds(self.weight)

    def get_objective_arguments(self) -> dict[str, Any]:
        return {"alpha": self.alpha, "l1_ratio": self.l1_ratio, **self._regularizer.to_arguments()}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        saved_family = checkpoint[CHECKPOINT_KEY].get("family", "gaussian")
        if saved_family != self._family.name:
            raise ValueError(
                f"The checkpoint has family={saved_family!r}, but this {type(self).__name__} has "
                f"{self._family.name!r}. Load it with the class that saved it."
            )

    def export_fit_state(self, state_dict: Mapping[str, Tensor]) -> dict[str, Any]:
        feature_std = self._regularizer.feature_std
        return super().export_fit_state(state_dict) | {
            "family": self._family.name,
            "feature_names": self.feature_names,
            "deviation": None if feature_std is None else feature_std.tolist(),
        }

    def restore_fit_state(self, fit_state: Mapping[str, Any]) -> None:
        super().restore_fit_state(fit_state)
        self.feature_names = fit_state["feature_names"]
        feature_std = fit_state["deviation"]
        self._regularizer.feature_std = None if feature_std is None else np.array(feature_std)


def _validate_target_given(target: Any) -> None:
    if target is None:
        raise ValueError("target is required, but is None. Pass it by keyword: target=y.")
