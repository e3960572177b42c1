"""Reporting the exact solve to Lightning as a training step: metrics, validation, checkpoints."""

from math import nan
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import Tensor

from spectre.parametric import private_api


def report_final_step(trainer: Trainer, objective: float) -> None:
    """Record a step with training loss `objective`, then run validation and checkpointing."""
    previous_metrics = dict(trainer.callback_metrics)
    private_api.increment_global_step(trainer)
    _log_training_loss(trainer, objective)
    if trainer.enable_validation:
        _run_validation(trainer)
    private_api.increment_logger_step(trainer)
    # Lightning replaces a metric's tensor when it is logged, so identity detects stale metrics.
    current_metrics = {
        name: value.clone()
        for name, value in trainer.callback_metrics.items()
        if value is not previous_metrics.get(name)
    }
    current_metrics["epoch"] = torch.tensor(trainer.current_epoch)
    current_metrics["step"] = torch.tensor(trainer.global_step)
    stale_metrics = dict.fromkeys(previous_metrics, torch.tensor(nan))
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, ModelCheckpoint):
            metrics = stale_metrics | current_metrics
            if callback.monitor is None or callback.monitor in current_metrics:
                private_api.save_top_k_checkpoint(callback, trainer, metrics)
            private_api.save_last_checkpoint(callback, trainer, metrics)


def _log_training_loss(trainer: Trainer, objective: float) -> None:
    """Set the metrics that `log_training_metrics` produces; `log` is not allowed at this stage."""
    values = {"train_loss_step": objective, "train_loss_epoch": objective}
    tensors: dict[str, Tensor] = {
        name: torch.tensor(objective, device=trainer.strategy.root_device)
        for name in ("train_loss", *values)
    }
    trainer.callback_metrics.update(tensors)
    trainer.logged_metrics.update({name: tensors[name] for name in values})
    trainer.progress_bar_metrics.update(values)
    for logger in trainer.loggers:
        logger.log_metrics(
            values | {"epoch": trainer.current_epoch}, private_api.get_logger_step(trainer)
        )
        logger.save()


def _run_validation(trainer: Any) -> None:
    """Validate without the callbacks that would save on their schedule or record an early stop."""
    callbacks = trainer.callbacks
    trainer.callbacks = [
        callback
        for callback in callbacks
        if not isinstance(callback, ModelCheckpoint | EarlyStopping)
    ]
    try:
        private_api.run_validation_loop(trainer)
    finally:
        trainer.callbacks = callbacks
