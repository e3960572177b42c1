"""The base class of models that have an exact solver, independent of the loss."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

from lightning.pytorch import Trainer
from torch import Tensor

from spectre.inputs.options import PER_FEATURE_OPTIONS
from spectre.parametric import private_api
from spectre.parametric.base import CHECKPOINT_KEY, Parametric
from spectre.parametric.certificate import Certificate, ModelState
from spectre.parametric.solvable_model import SolvableModel
from spectre.parametric.trainer_hooks import install_exact_finish

# These have a value for each feature, which is too long for a logger.
UNLOGGED_OPTIONS = (*PER_FEATURE_OPTIONS, "feature_groups")


class ExactModel(SolvableModel):
    """Keeps `gap` and `hparams` current, and makes `Trainer.fit` end with the exact solve."""

    _certificate: Certificate | None = None

    @property
    def trainer(self) -> Trainer:
        return super().trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        # Unlike a hook, this also runs for a subclass whose hooks do not call `super()`.
        Parametric.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if trainer is not None:
            install_exact_finish(trainer, self)

    @property
    def gap(self) -> float | None:
        """Duality gap of the last exact solve: an upper bound on `loss` minus its minimum.

        It is None before a solve, and while the parameters or the hyperparameters of the
        objective differ from those of that solve.
        """
        return self._get_gap(self.state_dict())

    def _get_gap(self, state_dict: Mapping[str, Tensor]) -> float | None:
        if self._certificate is None:
            return None
        return self._certificate.get_gap(self._get_state(state_dict))

    def _get_state(self, state_dict: Mapping[str, Tensor]) -> ModelState:
        parameters = dict(self.model.named_parameters(prefix="model"))
        return ModelState(
            {name: state_dict[name] for name in parameters if name in state_dict},
            self.get_objective_arguments(),
            tuple(name for name, value in parameters.items() if not value.requires_grad),
        )

    def _record_solve(self, gap: float) -> None:
        self._certificate = Certificate.from_state(gap, self._get_state(self.state_dict()))
        self.is_trained = True

    @property
    def hparams(self) -> Any:
        """The saved hyperparameters, with the current values of the constructor arguments."""
        hparams = super().hparams
        hparams.update(self._get_logged_arguments())
        return hparams

    @property
    def hparams_initial(self) -> Any:
        """The hyperparameters that loggers record at the start of a run."""
        hparams = super().hparams_initial
        hparams.update(self._get_logged_arguments())
        return hparams

    def _get_logged_arguments(self) -> dict[str, Any]:
        """Return the constructor arguments, except for the per-feature options."""
        arguments = self.get_constructor_arguments()
        return {name: value for name, value in arguments.items() if name not in UNLOGGED_OPTIONS}

    def on_train_start(self) -> None:
        self._certificate = None

    def export_fit_state(self, state_dict: Mapping[str, Tensor]) -> dict[str, Any]:
        # A weight-averaging callback saves parameters that differ from the module's.
        gap = self._get_gap(state_dict)
        certificate = self._certificate.to_dict() if self._certificate and gap is not None else None
        return super().export_fit_state(state_dict) | {"gap": gap, "certificate": certificate}

    def restore_fit_state(self, fit_state: Mapping[str, Any]) -> None:
        super().restore_fit_state(fit_state)
        entry = fit_state.get("certificate")
        self._certificate = Certificate.from_dict(entry) if entry else None

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        fit_state = checkpoint[CHECKPOINT_KEY]
        if "certificate" not in fit_state and fit_state["gap"] is not None:
            # Under weight averaging, the solution is in `current_model_state`.
            state = self._get_state(checkpoint.get("current_model_state", checkpoint["state_dict"]))
            saved_arguments = checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY]
            arguments = {
                name: saved_arguments.get(name, value)
                for name, value in state.hyperparameters.items()
            }
            state = replace(state, hyperparameters=arguments)
            certificate = Certificate.from_state(fit_state["gap"], state)
            self._certificate = replace(certificate, is_reconstructed=True)

    @private_api.restricted_classmethod
    def load_from_checkpoint(cls, *args: Any, **kwargs: Any) -> Self:
        """Load a module from a checkpoint of a Trainer or of `save_checkpoint`.

        Parameters
        ----------
        *args, **kwargs
            Arguments of `LightningModule.load_from_checkpoint`, of which only the path is
            required. Other keywords override the saved constructor arguments.

        Returns
        -------
        Self
            The module. Its `gap` is None if an override changes the objective.
        """
        module: Self = super().load_from_checkpoint(*args, **kwargs)
        # Lightning merges overrides into the checkpoint before `on_load_checkpoint` sees it.
        overrides = kwargs.keys() & {"hparams_file", "model", *module.get_objective_arguments()}
        if overrides and module._certificate and module._certificate.is_reconstructed:
            module._certificate = None
        return module
