"""The squared error, the deviance and R² of tensors."""

from collections.abc import Mapping
from math import isfinite
from typing import Any

import torch
from torch import Tensor, nn

from spectre.families.base import Family
from spectre.families.gaussian import GAUSSIAN
from spectre.inputs import scalars, targets
from spectre.inputs.arrays import to_real_array, validate_nonzero_weights
from spectre.parametric.batch import align_loss_inputs, diagnose_non_finite, to_tensor
from spectre.results.metrics import ErrorSums


class MSELoss(nn.Module):
    """Weighted squared error, `sign × Σᵢ vᵢ ‖targetᵢ − predictionᵢ‖² / Σᵢ vᵢ`.

    The error is summed over outputs. `v` holds the sample weights, which default to 1.

    Parameters
    ----------
    reduce : {"mean", "sum"}, default="mean"
        Reduction over samples. `"sum"` omits the division by `Σᵢ vᵢ`.
    sign : float, default=1.0
        Multiplier of the result.

    Examples
    --------
    >>> MSELoss()({"X": torch.tensor([[1.0, 2.0]]), "Y": torch.zeros(1, 2)})
    tensor(5.)
    """

    def __init__(self, reduce: str = "mean", sign: float = 1.0) -> None:
        super().__init__()
        self.reduce = scalars.validate_choice("reduce", reduce, ("mean", "sum"))
        self.sign = scalars.validate_real("sign", sign)
        if not isfinite(self.sign):
            raise ValueError(f"sign must be finite, not {sign}.")

    def forward(self, inputs: Mapping[str, Any]) -> Tensor:
        """Compute the loss.

        Parameters
        ----------
        inputs : dict
            The target as `"X"` and the prediction as `"Y"`, both of shape (n_samples,) or
            (n_samples, n_outputs), and optionally `"weights"`, of shape (n_samples,).

        Returns
        -------
        Tensor
            The scalar loss, in float32 or the dtype of the prediction if that is more precise.
        """
        if not isinstance(inputs, Mapping) or not {"X", "Y"} <= inputs.keys():
            raise ValueError(
                'MSELoss takes a dict with the target as "X" and the prediction as "Y".'
            )
        target, prediction, weights = align_loss_inputs(
            inputs["X"], inputs["Y"], inputs.get("weights")
        )
        prediction = prediction.to(_get_result_dtype(prediction))
        row_errors = (prediction - target.to(prediction)).square().sum(dim=1)
        return self.sign * _reduce_rows(row_errors, weights, self.reduce)

    def extra_repr(self) -> str:
        return f"reduce={self.reduce!r}, sign={self.sign}"


class DevianceLoss(nn.Module):
    """The weighted mean deviance of `family`, summed over outputs. It is called like `MSELoss`."""

    def __init__(self, family: Family) -> None:
        super().__init__()
        self.family = family

    def forward(self, inputs: Mapping[str, Any]) -> Tensor:
        target, prediction, weights = align_family_inputs(
            self.family, inputs["X"], inputs["Y"], inputs.get("weights")
        )
        # The terms of a large count cancel, so they need float64, which Apple's GPUs lack.
        values = prediction.float() if prediction.is_mps else prediction.double()
        row_errors = self.family.compute_deviance(target.to(values), values).sum(dim=1)
        return _reduce_rows(row_errors, weights, "mean").to(_get_result_dtype(prediction))

    def extra_repr(self) -> str:
        return repr(self.family.name)


def _reduce_rows(row_errors: Tensor, weights: Tensor | None, reduce: str) -> Tensor:
    if weights is None:
        return row_errors.mean() if reduce == "mean" else row_errors.sum()
    validate_nonzero_weights(weights)
    weights = weights / weights.sum() if reduce == "mean" else weights
    return (weights.to(row_errors) * row_errors).sum()


def align_family_inputs(
    family: Family, target: Any, prediction: Tensor, weights: Any
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Validate `target` and apply `align_loss_inputs`. Class indices become indicators."""
    target = to_tensor("target", target)
    if family.couples_outputs:
        if target.shape[1:] not in ((), (1,)):
            raise ValueError(
                f"target must hold class indices of shape (n,), not {tuple(target.shape)}."
            )
        classes = torch.arange(prediction.shape[-1], device=target.device)
        indices, target = target.reshape(-1), target.reshape(-1, 1) == classes
        if not target.any(dim=1).all():
            targets.find_label_indices("y", to_real_array("y", indices), classes.numpy(force=True))
    elif not (family.is_quadratic or family.is_valid_target(target).all()):
        targets.validate_target(family, to_real_array("y", target))
    return align_loss_inputs(target, prediction, weights)


def r2_loss(target: Any, prediction: Any, weights: Any = None, reduce: str = "mean") -> Tensor:
    """Compute the coefficient of determination, R². Higher values are better.

    For each output, `R² = 1 − Σᵢ vᵢ (targetᵢ − predictionᵢ)² / Σᵢ vᵢ (targetᵢ − mean)²`, with the
    weighted mean of the target. A constant target scores 1 if predicted exactly, and 0 otherwise.

    Parameters
    ----------
    target, prediction : array-like of shape (n_samples,) or (n_samples, n_outputs)
        True and predicted values.
    weights : array-like of shape (n_samples,), optional
        Non-negative sample weights `v`.
    reduce : {"mean", "sum", "none"}, default="mean"
        Reduction over outputs.

    Returns
    -------
    Tensor
        A scalar, or shape (n_outputs,) with `reduce="none"`.

    Examples
    --------
    >>> r2_loss(torch.tensor([1.0, 2.0, 3.0]), torch.tensor([1.0, 2.0, 4.0]))
    tensor(0.5000)
    """
    scalars.validate_choice("reduce", reduce, ("mean", "sum", "none"))
    target, prediction, weights = align_loss_inputs(target, prediction, weights)
    sums = compute_error_sums(target, prediction, weights)
    diagnose_non_finite(sums.deviance, target=target, prediction=prediction)
    r2: Tensor = sums.compute_scores().to(prediction.device, _get_result_dtype(prediction))
    if reduce == "none":
        return r2
    return r2.mean() if reduce == "mean" else r2.sum()


def compute_error_sums(
    target: Tensor, prediction: Tensor, weights: Tensor | None, family: Family = GAUSSIAN
) -> ErrorSums:
    """Compute the float64 sums that define R², from the results of `align_loss_inputs`."""
    device = "cpu" if prediction.is_mps else prediction.device  # Apple's GPUs have no float64.
    weights = torch.ones(len(target)) if weights is None else weights
    validate_nonzero_weights(weights)
    target, prediction, weights = (
        item.to(device).double() for item in (target, prediction, weights)
    )
    return ErrorSums.from_predictions(target, prediction, weights, family)


def _get_result_dtype(prediction: Tensor) -> torch.dtype:
    return torch.promote_types(prediction.dtype, torch.float32)
