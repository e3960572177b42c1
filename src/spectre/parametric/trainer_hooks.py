"""The callback that checks the training objective, and ends `Trainer.fit` with the exact solve."""

from copy import copy
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from spectre.data.batches import unpack_batch
from spectre.parametric import private_api
from spectre.parametric.base import has_zero_weights
from spectre.parametric.batch import DataBatch
from spectre.parametric.final_step import report_final_step
from spectre.parametric.objective_check import build_unsolvable_error
from spectre.parametric.solvable_model import SolvableModel
from spectre.parametric.training_data import (
    explain_unreadable_data,
    get_process_group,
    get_training_batches,
)
from spectre.runtime.distributed import Communicator

# Number of initial steps whose loss is checked, in addition to the first of each epoch. One is not
# enough, because zero initial weights hide an extra penalty. A check costs two forward passes.
_CHECKED_STEP_COUNT = 3


def install_exact_finish(trainer: Any, module: SolvableModel) -> None:
    """Register `ExactFinish` first, so that it solves before the other `on_train_end` hooks."""
    other_callbacks = [
        callback for callback in trainer.callbacks if not isinstance(callback, ExactFinish)
    ]
    trainer.callbacks = [ExactFinish(module), *other_callbacks]


class ExactFinish(Callback):
    """Checks the training loss, and runs the exact solve at the end of training.

    A Tuner removes all callbacks during its trials, so the trials run no solve.
    """

    def __init__(self, module: SolvableModel) -> None:
        self._module = module
        self._has_started = False
        self._checked_count = 0
        self._is_check_pending = False
        self._batch: DataBatch | None = None

    def _is_enabled(self, trainer: Any) -> bool:
        return (
            trainer.lightning_module is self._module
            and self._module.exact_finish
            and not trainer.fast_dev_run
        )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._has_started = True
        if self._is_enabled(trainer):
            self._module.validate_solvable()
            if reason := explain_unreadable_data(trainer):
                raise build_unsolvable_error(reason)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        is_due = batch_idx == 0 or self._checked_count < _CHECKED_STEP_COUNT
        self._is_check_pending = is_due and self._is_enabled(trainer)
        if not self._is_check_pending:
            return
        communicator = Communicator(get_process_group(trainer))
        with communicator.synchronize_errors():
            self._batch = _copy_weighted_batch(batch)
        # All ranks must check the same steps, because each check is a collective operation.
        self._checked_count += any(communicator.gather_results(lambda: self._batch is not None))

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        if self._is_check_pending:
            scaler = getattr(trainer.precision_plugin, "scaler", None)
            loss_scale = 1.0 if scaler is None else scaler.get_scale()
            self._validate_step(trainer, loss.item() * trainer.accumulate_grad_batches / loss_scale)

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if self._is_check_pending:
            self._validate_step(trainer, None)

    def _validate_step(self, trainer: Trainer, loss: float | None) -> None:
        batch, self._batch, self._is_check_pending = self._batch, None, False
        with Communicator(get_process_group(trainer)).synchronize_errors():
            if batch is None:
                return
            if loss is None:
                raise build_unsolvable_error(
                    "training_step returned no loss for a batch with nonzero weights."
                )
            with trainer.precision_plugin.train_step_context():
                reference = self._module.compute_reference_loss(*batch)
            reference.validate_value("training_step", loss)
            if self._checked_count == 1:
                self._module.validate_loss(batch)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_enabled(trainer):
            self._run_exact_finish(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning skips the training hooks if a resumed checkpoint has no step left.
        was_skipped = not self._has_started and trainer.ckpt_path is not None
        has_data = trainer.train_dataloader is not None and trainer.num_training_batches > 0
        if was_skipped and has_data and self._is_enabled(trainer) and self._module.gap is None:
            self.on_train_start(trainer, pl_module)
            self._run_exact_finish(trainer)

    def _run_exact_finish(self, trainer: Trainer) -> None:
        """Solve exactly, copy the solution to any averaged models, and log it."""
        objective = self._module.solve_batches(
            get_training_batches(trainer),
            partial(private_api.prepare_training_batch, trainer),
            get_process_group(trainer),
        )
        # An average would otherwise replace the solution in validation, checkpoints and the module.
        for model in private_api.get_averaged_models(trainer):
            for average, exact in zip(model.parameters(), self._module.parameters(), strict=True):
                average.data = exact.detach().to(average.device, copy=True)
        report_final_step(trainer, objective)


def _copy_weighted_batch(batch: Any) -> DataBatch | None:
    """Return a copy that a step cannot edit in place, or None if all weights are zero."""
    try:
        fields = DataBatch(*unpack_batch(batch))
    except (TypeError, ValueError) as error:
        raise build_unsolvable_error(str(error)) from error
    if has_zero_weights(fields.weights):
        return None
    return DataBatch(
        *(field.detach().clone() if torch.is_tensor(field) else copy(field) for field in fields)
    )
