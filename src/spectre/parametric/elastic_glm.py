"""`ElasticGLM`: a linear layer that is trained to the exact optimum of a penalized likelihood."""

from typing import Any

from torch import Tensor, nn

from spectre.families.factory import DEFAULT_TWEEDIE_POWER
from spectre.inputs.options import Settings
from spectre.parametric import layer
from spectre.parametric.container import ModelType
from spectre.parametric.elastic_module import ElasticModule
from spectre.parametric.exact_model import UNLOGGED_OPTIONS
from spectre.parametric.linear_module import DEFAULT_L1_RATIO
from spectre.parametric.losses import DevianceLoss
from spectre.parametric.optimizer_config import ClassReference


class ElasticGLM(ElasticModule):
    """An elastic-net generalized linear model as a Lightning module.

    It is `ElasticLinear` with the deviance of `family` in place of the squared error, and has the
    same members and Trainer behavior. Calling it returns the linear predictor `η`, such as logits.
    Validation logs `val_loss` (half the mean deviance), `val_d2` (the fraction of deviance
    explained) and, for classification, `val_accuracy`.

    Parameters
    ----------
    model : ModelType
        One `nn.Linear`. It has one output for each class if `family` is "multinomial", and
        otherwise one for each column of the target.
    family : {"binomial", "multinomial", "poisson", "gamma", "tweedie", "gaussian"}
        The loss. A multinomial target holds class indices, and a binomial one 0, 1 or proportions.
    alpha, l1_ratio, optimizer_fn, optimizer_kwargs, lr_scheduler_fn, lr_scheduler_kwargs
        As in `ElasticLinear`.
    device, exact_finish, standardize, penalty_factor, lower, upper, joint
        As in `ElasticLinear`.
    feature_groups, within_group_ratio
        As in `ElasticLinear`.
    tweedie_power : float, default=1.5
        For "tweedie", the power of the mean in the variance, from 1 to 2.

    Examples
    --------
    >>> X = [[0.0, 1.0], [1.0, 0.0], [2.0, 1.0], [3.0, 0.0]]
    >>> module = ElasticGLM(model=nn.Linear(2, 1), family="binomial", alpha=0.1)
    >>> module.fit(X, [0, 0, 1, 1]).predict(X).tolist()
    [0, 0, 1, 1]
    """

    def __init__(
        self,
        *,
        model: ModelType | layer.LayerDescription,
        family: str,
        alpha: float = 1.0,
        l1_ratio: float = DEFAULT_L1_RATIO,
        optimizer_fn: str | type | ClassReference | None = None,
        optimizer_kwargs: dict[str, Any] | None = None,
        lr_scheduler_fn: str | type | ClassReference | None = None,
        lr_scheduler_kwargs: dict[str, Any] | None = None,
        device: str = "cuda",
        exact_finish: bool = True,
        standardize: bool = False,
        penalty_factor: Any = None,
        lower: Any = None,
        upper: Any = None,
        joint: bool = False,
        feature_groups: Any = None,
        within_group_ratio: float = 0.0,
        tweedie_power: float = DEFAULT_TWEEDIE_POWER,
    ) -> None:
        settings = Settings.from_options({"family": family, "tweedie_power": tweedie_power})
        if settings.create_family().is_survival:
            raise ValueError(
                "ElasticGLM does not support family='cox', whose loss is not a sum over batches. "
                "Use spectre.fit."
            )
        super().__init__(
            model=model,
            family=settings.create_family(),
            loss_fn=DevianceLoss(settings.create_family()),
            alpha=alpha,
            l1_ratio=l1_ratio,
            exact_finish=exact_finish,
            penalty_options={
                "standardize": standardize,
                "penalty_factor": penalty_factor,
                "lower": lower,
                "upper": upper,
                "joint": joint,
                "feature_groups": feature_groups,
                "within_group_ratio": within_group_ratio,
            },
            optimizer_fn=optimizer_fn,
            optimizer_kwargs=optimizer_kwargs,
            lr_scheduler_fn=lr_scheduler_fn,
            lr_scheduler_kwargs=lr_scheduler_kwargs,
            device=device,
        )
        self.save_hyperparameters(self._get_logged_arguments(), ignore=list(UNLOGGED_OPTIONS))

    @property
    def family(self) -> str:
        """Name of the family."""
        return self._family.name

    def predict(self, X: Any) -> Tensor:
        """Predict the class index, or the mean of the target, without gradients.

        Parameters
        ----------
        X : array-like, sparse matrix or table of shape (n_samples, in_features)
            Input data. Arrays and tensors may have several leading dimensions.

        Returns
        -------
        Tensor of shape (n_samples, out_features)
            The shape is (n_samples,) for one class in each row.
        """
        linear_predictor, family = self._compute_linear_predictor(X), self._family
        if family.couples_outputs:
            return linear_predictor.argmax(dim=-1)
        if family.is_classification:
            return (linear_predictor > 0).long().squeeze(-1)
        return family.apply_inverse_link(linear_predictor)  # type: ignore[no-any-return]

    def predict_proba(self, X: Any) -> Tensor:
        """Predict the probability of each class, without gradients.

        Parameters
        ----------
        X : array-like, sparse matrix or table of shape (n_samples, in_features)
            Input data.

        Returns
        -------
        Tensor of shape (n_samples, n_classes)
            For several binomial outputs, (n_samples, out_features, 2).
        """
        linear_predictor = self._compute_linear_predictor(X)
        if not self._family.couples_outputs:
            linear_predictor = linear_predictor.squeeze(-1)
        return self._family.compute_probabilities(linear_predictor)  # type: ignore[no-any-return]

    def _create_reference_loss(self) -> nn.Module:
        return DevianceLoss(self._family)

    def _has_custom_loss(self) -> bool:
        return super()._has_custom_loss() or vars(self.loss_fn).get("family") != self._family

    def _name_metrics(self, deviance: float, score: float, accuracy: float) -> dict[str, float]:
        metrics = {"loss": deviance / 2, "d2": score}
        return metrics | {"accuracy": accuracy} if self._family.is_classification else metrics

    def get_objective_arguments(self) -> dict[str, Any]:
        return super().get_objective_arguments() | self._family.to_options()
