"""All uses of the private APIs of Lightning and torch in this package.

No function here has a public equivalent. `test_private_api.py` fails if one of the APIs changes.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging, WeightAveraging
from torch import Tensor, nn
from torch.utils.data._utils.collate import collate, default_collate_fn_map

if TYPE_CHECKING:
    restricted_classmethod = classmethod
else:
    from lightning.pytorch.utilities.model_helpers import (
        _restricted_classmethod as restricted_classmethod,
    )

__all__ = ["restricted_classmethod"]


def register_collate_function(item_type: type, function: Callable[..., Any]) -> None:
    """Make `default_collate` call `function` for items of `item_type`."""
    default_collate_fn_map[item_type] = function


def collate_optional(items: Sequence[Any], collate_fn_map: Any) -> Any:
    """Collate `items`, keeping None at any depth, where `default_collate` raises an error."""
    return collate(items, collate_fn_map={**collate_fn_map, type(None): lambda *_, **__: None})


def is_in_training_step(module: LightningModule) -> bool:
    """Return whether a Trainer, rather than the user, is calling `training_step`."""
    return module._trainer is not None and module._current_fx_name == "training_step"


def has_forward_hooks(module: nn.Module) -> bool:
    """Return whether calling `module` runs a module-level or global forward hook."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or nn.modules.module._global_forward_hooks
        or nn.modules.module._global_forward_pre_hooks
    )


def prepare_training_batch(trainer: Trainer, batch: Any) -> Any:
    """Apply the precision plugin and the transfer hooks in the training loop's order."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=0)


def get_total_batch_index(trainer: Trainer) -> int:
    """Return the index of the current training batch, counted across epochs."""
    return trainer.fit_loop.total_batch_idx


def increment_global_step(trainer: Trainer) -> None:
    epoch_loop = trainer.fit_loop.epoch_loop
    progress = (
        epoch_loop.automatic_optimization.optim_progress.optimizer.step
        if trainer.lightning_module.automatic_optimization
        else epoch_loop.manual_optimization.optim_step_progress
    )
    progress.increment_ready()
    progress.increment_completed()


def get_logger_step(trainer: Trainer) -> int:
    """Return the step under which the loggers record the current training step."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def increment_logger_step(trainer: Trainer) -> None:
    trainer.fit_loop.epoch_loop._batches_that_stepped += 1


def run_validation_loop(trainer: Trainer) -> None:
    """Run validation during `Trainer.fit`, which `Trainer.validate` would tear down."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    loop.restarting = False
    trainer.validating = True
    loop.run()
    trainer.training = True


def save_top_k_checkpoint(
    callback: ModelCheckpoint, trainer: Trainer, metrics: dict[str, Tensor]
) -> None:
    callback._save_topk_checkpoint(trainer, metrics)


def save_last_checkpoint(
    callback: ModelCheckpoint, trainer: Trainer, metrics: dict[str, Tensor]
) -> None:
    """Save the current step to `last.ckpt`, as a file if there is no checkpoint to link to."""
    if callback.save_last == "link" and callback._last_global_step_saved != trainer.global_step:
        if callback.last_model_path:  # A write through the link would overwrite its target.
            trainer.strategy.remove_checkpoint(callback.last_model_path)
        callback._last_checkpoint_saved = ""
    callback._save_last_checkpoint(trainer, metrics)


def get_averaged_models(trainer: Trainer) -> Iterator[nn.Module]:
    """Yield the copies of the module that weight-averaging callbacks hold."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, WeightAveraging | StochasticWeightAveraging) and (
            callback._average_model is not None
        ):
            yield callback._average_model
