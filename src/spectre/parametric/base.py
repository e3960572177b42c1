"""The base class of trainable models: layers, device, optimizer, scheduler and checkpoints."""

import os
from collections.abc import Mapping
from typing import Any

import lightning
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, optim
from torch.optim import lr_scheduler

from spectre.data.batches import unpack_batch
from spectre.inputs import scalars
from spectre.parametric import private_api
from spectre.parametric.container import ModelType, build_container
from spectre.parametric.optimizer_config import ClassReference, ComponentConfig, to_builtin_types
from spectre.runtime.atomic_write import open_atomic

CHECKPOINT_KEY = "spectre"
CHECKPOINT_FORMAT = 1


class Parametric(LightningModule):
    """Base class of trainable models. A subclass implements `loss` and `score_step`.

    Parameters
    ----------
    model : ModelType
        A module, or an `nn.Sequential`, list or dict of modules that are applied in order.
    optimizer_fn : str or type, optional
        Name of a class in `torch.optim`, or any optimizer class. The default is Adam.
    optimizer_kwargs : dict, optional
        Keyword arguments of the optimizer.
    lr_scheduler_fn : str or type, optional
        Name of a class in `torch.optim.lr_scheduler`, or any scheduler class.
    lr_scheduler_kwargs : dict, optional
        Keyword arguments of the scheduler.
    device : {"cuda", "cpu"}, default="cuda"
        Device of the parameters. `"cuda"` falls back to the CPU if CUDA is unavailable.

    Attributes
    ----------
    model : nn.Sequential
        The layers, indexed by position or by the keys of the dict that was passed.
    is_trained : bool
        True after training or loading a trained checkpoint. It can be set.

    Examples
    --------
    >>> class MedianRegressor(Parametric):
    ...     def loss(self, X, weights=None, target=None):
    ...         return (self(X) - target).abs().mean()
    >>> MedianRegressor(model=torch.nn.Linear(3, 1), optimizer_kwargs={"lr": 0.1}).lr
    0.1
    """

    def __init__(
        self,
        *,
        model: ModelType,
        optimizer_fn: str | type | ClassReference | None = None,
        optimizer_kwargs: dict[str, Any] | None = None,
        lr_scheduler_fn: str | type | ClassReference | None = None,
        lr_scheduler_kwargs: dict[str, Any] | None = None,
        device: str = "cuda",
    ) -> None:
        super().__init__()
        self.model = build_container(model)
        optimizer_fn = "Adam" if optimizer_fn is None else optimizer_fn
        self._optimizer = ComponentConfig(
            "optimizer", optim, optim.Optimizer, optimizer_fn, optimizer_kwargs
        )
        self._scheduler = None
        if lr_scheduler_fn is not None:
            self._scheduler = ComponentConfig(
                "lr_scheduler",
                lr_scheduler,
                lr_scheduler.LRScheduler,
                lr_scheduler_fn,
                lr_scheduler_kwargs,
            )
        self._device_name = scalars.validate_choice("device", str(device), ("cuda", "cpu"))
        self.is_trained = False
        self.to(self._device_name if torch.cuda.is_available() else "cpu")
        self.register_state_dict_post_hook(_attach_worker_state)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_pre_hook(_restore_worker_state)  # type: ignore[no-untyped-call]

    @property
    def lr(self) -> Any:
        """The optimizer's initial learning rate, which `Tuner.lr_find` sets."""
        return self._optimizer.get_option("lr")

    @lr.setter
    def lr(self, value: Any) -> None:
        self._optimizer.set_option("lr", value)

    def forward_step(self, X: Any) -> Tensor:
        """Apply `model` to a batch.

        Parameters
        ----------
        X : Tensor
            Input of the first layer.

        Returns
        -------
        Tensor
            Output of the last layer.
        """
        prediction: Tensor = self.model(X)
        return prediction

    def forward(self, X: Any) -> Tensor:
        """Return `forward_step(X)`."""
        return self.forward_step(X)

    def loss(self, X: Any, weights: Any = None, target: Any = None) -> Tensor:
        """Compute the scalar training loss of a batch. Subclasses must implement it."""
        raise NotImplementedError(f"{type(self).__name__} must define loss.")

    def score_step(self, X: Any, weights: Any = None, target: Any = None) -> Tensor:
        """Compute the evaluation score of a batch. Subclasses must implement it."""
        raise NotImplementedError(f"{type(self).__name__} must define score_step.")

    def score(self, X: Any, target: Any = None, *, weights: Any = None) -> Tensor:
        """Evaluate `score_step` without gradients. `is_trained` must be True.

        Parameters
        ----------
        X : array-like of shape (n_samples, in_features)
            Input data.
        target : array-like of shape (n_samples,) or (n_samples, out_features)
            Target values.
        weights : array-like of shape (n_samples,), optional
            Non-negative sample weights.

        Returns
        -------
        Tensor
            The score, which is R² for `ElasticLinear` and the fraction of deviance explained for
            `ElasticGLM`.
        """
        if not self.is_trained:
            raise RuntimeError(
                "The model is not trained. Call fit() or Trainer.fit(), or set "
                "is_trained = True after a custom training loop."
            )
        with torch.no_grad():
            return self.score_step(X, weights, target)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor | None:
        """Compute and log the loss of a batch. It can also be called without a Trainer.

        Parameters
        ----------
        batch : DataBatch, tuple, list or dict
            `(X, target)`, `(X, weights, target)`, or a dict with the keys of `DataBatch`.
        batch_idx : int
            Index of the batch. It is not used.

        Returns
        -------
        Tensor or None
            The loss. Under a Trainer, a batch whose weights are all zero gives None, or a zero
            loss in distributed training.
        """
        X, weights, target = unpack_batch(batch)
        if private_api.is_in_training_step(self) and has_zero_weights(weights):
            if self.trainer.world_size == 1:
                return None
            # Every rank must take part in the gradient all-reduce.
            return torch.stack([(0 * parameter).sum() for parameter in self.parameters()]).sum()
        loss = self.loss(X, weights, target)
        self.log_training_metrics(loss)
        return loss

    def log_training_metrics(self, loss: Tensor) -> None:
        """Log `train_loss` for the step and the epoch, if a Trainer is calling `training_step`.

        Parameters
        ----------
        loss : Tensor
            Scalar loss of the current batch.
        """
        if private_api.is_in_training_step(self):
            self.log("train_loss", loss, prog_bar=True, on_step=True, on_epoch=True, batch_size=1)

    def configure_optimizers(self) -> Any:
        """Build the optimizer and the scheduler, in the format that Lightning expects."""
        optimizer = self._optimizer.build_instance(self.parameters())
        if self._scheduler is None:
            return optimizer
        scheduler = self._scheduler.build_instance(optimizer)
        config = {"scheduler": scheduler}
        if isinstance(scheduler, lr_scheduler.OneCycleLR | lr_scheduler.CyclicLR):
            config["interval"] = "step"  # These schedulers count steps in batches.
        elif isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
            trainer = get_attached_trainer(self)
            interval = trainer and trainer.enable_validation and trainer.check_val_every_n_epoch
            monitor = "val_loss" if interval else "train_loss"
            config |= {"monitor": monitor, "frequency": interval or 1}
        return {"optimizer": optimizer, "lr_scheduler": config}

    def on_train_end(self) -> None:
        self.is_trained = True

    def get_constructor_arguments(self) -> dict[str, Any]:
        """Return the constructor arguments as built-in types, for `load_from_checkpoint`."""
        scheduler_arguments = self._scheduler.to_arguments() if self._scheduler else {}
        return {
            **self._optimizer.to_arguments(),
            **scheduler_arguments,
            "device": self._device_name,
        }

    def export_fit_state(self, state_dict: Mapping[str, Tensor]) -> dict[str, Any]:
        """Return the results of training that `state_dict` does not contain, as built-in types."""
        return {"is_trained": bool(self.is_trained or self.global_step > 0)}

    def restore_fit_state(self, fit_state: Mapping[str, Any]) -> None:
        """Apply a result of `export_fit_state`."""
        self.is_trained = fit_state["is_trained"]

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Atomically write a checkpoint for `load_from_checkpoint`, without a Trainer.

        Parameters
        ----------
        path : str or path-like
            File to write. The checkpoint contains no optimizer state.
        """
        checkpoint = {
            "epoch": self.current_epoch,
            "global_step": self.global_step,
            "pytorch-lightning_version": lightning.__version__,
            "state_dict": self.state_dict(),
            self.CHECKPOINT_HYPER_PARAMS_KEY: dict(self.hparams),
        }
        self.on_save_checkpoint(checkpoint)
        with open_atomic(path) as stream:
            torch.save(checkpoint, stream)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # A scheduler may produce NumPy scalars, which `weights_only=True` cannot load.
        for key in checkpoint.keys() & {"optimizer_states", "lr_schedulers"}:
            checkpoint[key] = to_builtin_types(checkpoint[key])
        key = self.CHECKPOINT_HYPER_PARAMS_KEY
        checkpoint[key] = {**checkpoint.get(key, {}), **self.get_constructor_arguments()}
        fit_state = self.export_fit_state(checkpoint["state_dict"])
        checkpoint[CHECKPOINT_KEY] = {"format": CHECKPOINT_FORMAT, **fit_state}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if CHECKPOINT_KEY not in checkpoint:
            raise ValueError(
                f"The checkpoint has no {CHECKPOINT_KEY!r} entry, so it was not saved by Spectre."
            )
        version = checkpoint[CHECKPOINT_KEY]["format"]
        if version > CHECKPOINT_FORMAT:
            raise ValueError(
                f"The checkpoint has format {version}, but the latest supported format is "
                f"{CHECKPOINT_FORMAT}. Upgrade Spectre to load it."
            )
        self.restore_fit_state(checkpoint[CHECKPOINT_KEY])


def get_attached_trainer(module: LightningModule) -> Trainer | None:
    """Return the Trainer of `module`, or None if it has none."""
    try:
        return module.trainer if module.fabric is None else None
    except RuntimeError:
        return None


def _attach_worker_state(
    module: Parametric, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any]
) -> None:
    """Add the fit state to the `state_dict`, the only state that a spawned worker returns."""
    trainer = get_attached_trainer(module)
    if trainer is not None and trainer.strategy.launcher is not None and trainer.state.finished:
        local_state = {key.removeprefix(prefix): value for key, value in state_dict.items()}
        metadata[CHECKPOINT_KEY] = module.export_fit_state(local_state)


def _restore_worker_state(
    module: Parametric, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    if CHECKPOINT_KEY in metadata:
        module.restore_fit_state(metadata[CHECKPOINT_KEY])


def has_zero_weights(weights: Any) -> bool:
    """Return whether `weights` is given and all its entries are zero."""
    return weights is not None and not torch.as_tensor(weights).any()
