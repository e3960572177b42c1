"""Validation, test and predict steps for a model of one family."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor

from spectre.data.batches import flatten_rows, get_batch_data, unpack_batch
from spectre.data.samplers import count_unpadded_rows
from spectre.families.base import Family
from spectre.parametric.base import Parametric, has_zero_weights
from spectre.parametric.batch import diagnose_non_finite
from spectre.parametric.losses import align_family_inputs, compute_error_sums
from spectre.parametric.training_data import get_process_group
from spectre.results.metrics import ErrorSums
from spectre.runtime.distributed import Communicator


@dataclass(frozen=True)
class MetricSums:
    errors: ErrorSums
    correct_weight: float
    """The weight of the rows whose class is predicted correctly, averaged over outputs."""

    def __add__(self, other: MetricSums) -> MetricSums:
        return MetricSums(self.errors + other.errors, self.correct_weight + other.correct_weight)

    def move_to_cpu(self) -> MetricSums:
        tensors = {
            name: value.cpu() for name, value in vars(self.errors).items() if name != "family"
        }
        return replace(self, errors=replace(self.errors, **tensors))


class RegressionModule(Parametric):
    """Logs the metrics of each full dataset, which differ from their means over batches."""

    _family: Family

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._sums_by_loader: dict[int, MetricSums] = {}
        self._remaining_row_counts: dict[int, float] = {}

    def predict(self, X: Any) -> Tensor:
        """Predict without gradients, and raise a `ValueError` for NaN or infinity in `X`.

        Parameters
        ----------
        X : array-like, sparse matrix or table of shape (n_samples, in_features)
            Input data. Arrays and tensors may have several leading dimensions.

        Returns
        -------
        Tensor of shape (n_samples, out_features)
            Predictions, with the device and dtype of the layer.
        """
        return self._compute_linear_predictor(X)

    def _compute_linear_predictor(self, X: Any) -> Tensor:
        with torch.no_grad():
            return diagnose_non_finite(self(X), X=X)

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        return self.predict(get_batch_data(batch))

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        X, weights, target = unpack_batch(batch)
        # A distributed sampler pads with repeated rows, which must not be counted.
        remaining_count = self._remaining_row_counts.get(dataloader_idx)
        if remaining_count is not None:
            self._remaining_row_counts[dataloader_idx] -= len(target)
            if remaining_count <= 0:
                return
            if remaining_count < len(target):
                row_slice = slice(int(remaining_count))
                X, target = X[row_slice], target[row_slice]
                weights = None if weights is None else weights[row_slice]
        if not has_zero_weights(weights):
            X, weights, target = flatten_rows(X, weights, target)
            sums = self._sum_metrics(target, self._compute_linear_predictor(X), weights)
            _accumulate_sums(self._sums_by_loader, dataloader_idx, sums)

    def _sum_metrics(self, target: Any, linear_predictor: Tensor, weights: Any) -> MetricSums:
        family, correct_weight = self._family, 0.0
        y, linear_predictor, weights = align_family_inputs(
            family, target, linear_predictor, weights
        )
        errors = compute_error_sums(y, linear_predictor, weights, family)
        diagnose_non_finite(errors.deviance, target=target)
        if family.is_classification:
            y = y.to(errors.deviance)
            values = linear_predictor.detach().to(y.device)
            if family.couples_outputs:
                row_scores = y.gather(1, values.argmax(dim=1, keepdim=True))
            else:
                row_scores = torch.where(values > 0, y, 1 - y)
            row_scores = row_scores.detach().mean(dim=1)
            correct_weight = float(
                row_scores.sum() if weights is None else row_scores @ weights.detach().to(y)
            )
        return MetricSums(errors, correct_weight)

    def _name_metrics(self, deviance: float, score: float, accuracy: float) -> dict[str, float]:
        """Return the metrics to log, given the mean deviance and the fraction of it explained."""
        raise NotImplementedError(f"{type(self).__name__} must define _name_metrics.")

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.validation_step(batch, batch_idx, dataloader_idx)

    def on_validation_start(self) -> None:
        self._reset_metrics(self.trainer.val_dataloaders)

    def on_test_start(self) -> None:
        self._reset_metrics(self.trainer.test_dataloaders)

    def _reset_metrics(self, loaders: Any) -> None:
        self._sums_by_loader, self._remaining_row_counts = {}, {}
        if self.trainer.world_size > 1:
            for index, loader in enumerate(CombinedLoader(loaders).flattened):
                self._remaining_row_counts[index] = count_unpadded_rows(loader)

    def on_validation_epoch_end(self) -> None:
        self._log_metrics("val")

    def on_test_epoch_end(self) -> None:
        self._log_metrics("test")

    def _log_metrics(self, stage: str) -> None:
        local_sums = {index: sums.move_to_cpu() for index, sums in self._sums_by_loader.items()}
        self._sums_by_loader = {}
        totals: dict[int, MetricSums] = {}
        for rank_sums in Communicator(get_process_group(self.trainer)).gather_results(
            lambda: local_sums
        ):
            for index, sums in rank_sums.items():
                _accumulate_sums(totals, index, sums)
        for index, sums in sorted(totals.items()):
            errors, weight = sums.errors, float(sums.errors.total_weight)
            deviance, score = float(errors.deviance.sum()), float(errors.compute_scores().mean())
            metrics = self._name_metrics(deviance / weight, score, sums.correct_weight / weight)
            suffix = f"/dataloader_idx_{index}" if index else ""
            for name, value in metrics.items():
                self.log(f"{stage}_{name}{suffix}", value, sync_dist=True, add_dataloader_idx=False)


def _accumulate_sums(totals: dict[int, MetricSums], loader_index: int, sums: MetricSums) -> None:
    totals[loader_index] = totals[loader_index] + sums if loader_index in totals else sums
