"""The interface through which the Trainer hooks check and solve a model."""

from collections.abc import Callable, Iterable
from typing import Any

from spectre.parametric.base import Parametric
from spectre.parametric.batch import DataBatch
from spectre.parametric.objective_check import ReferenceLoss, suppress_logging, use_probe_parameters


class SolvableModel(Parametric):
    """A subclass sets `exact_finish`, and implements what raises `NotImplementedError`."""

    exact_finish: bool

    @property
    def gap(self) -> float | None:
        raise NotImplementedError(f"{type(self).__name__} must define gap.")

    def validate_solvable(self) -> None:
        """Raise an error if the model's structure or options rule out an exact solve."""
        raise NotImplementedError(f"{type(self).__name__} must define validate_solvable.")

    def compute_reference_loss(self, X: Any, weights: Any, target: Any) -> ReferenceLoss:
        """Return the solver's objective on a batch, bypassing all overrides and hooks."""
        raise NotImplementedError(f"{type(self).__name__} must define compute_reference_loss.")

    def solve_batches(
        self, batches: Iterable[Any], transform_batch: Callable[[Any], Any], group: Any
    ) -> float:
        """Solve on `transform_batch(batch)` for all ranks' `batches`, and return the objective."""
        raise NotImplementedError(f"{type(self).__name__} must define solve_batches.")

    def get_objective_arguments(self) -> dict[str, Any]:
        """Return the constructor arguments that define the objective, as built-in types."""
        raise NotImplementedError(f"{type(self).__name__} must define get_objective_arguments.")

    def validate_loss(self, batch: DataBatch) -> None:
        """Raise an error unless `loss` equals the solver's objective on `batch`."""
        with use_probe_parameters(self.model), suppress_logging(self):
            self.compute_reference_loss(*batch).validate_value("loss", float(self.loss(*batch)))
