"""`ElasticLinear`: a linear layer that is trained to the exact elastic-net optimum."""

from typing import Any

from torch import nn

from spectre.families.gaussian import GAUSSIAN
from spectre.parametric import layer
from spectre.parametric.container import ModelType
from spectre.parametric.elastic_module import ElasticModule
from spectre.parametric.exact_model import UNLOGGED_OPTIONS
from spectre.parametric.linear_module import DEFAULT_L1_RATIO
from spectre.parametric.losses import MSELoss
from spectre.parametric.objective_check import (
    build_unsolvable_error,
)
from spectre.parametric.optimizer_config import ClassReference, validate_kwargs
from spectre.subproblem.statistics import SummaryStatistics


class ElasticLinear(ElasticModule):
    """Elastic-net linear regression as a Lightning module.

    With sample weights `v` that sum to `V`, the objective is::

        1/(2V) Σᵢ vᵢ ‖yᵢ − b − W xᵢ‖²  +  alpha (l1_ratio Σ|W| + (1 − l1_ratio)/2 ΣW²)

    `fit` minimizes it exactly. `Trainer.fit` does the same at the end of training, so with
    `exact_finish=True` the optimizer does not affect the final weights.

    Parameters
    ----------
    model : ModelType
        One `nn.Linear`: alone, in nested containers, or in a module that only wraps it. It is
        updated in place. A layer with `bias=False` has no intercept.
    alpha : float, default=1.0
        Penalty strength. It must be positive.
    l1_ratio : float, default=0.5
        Weight of the L1 term in the penalty, from 0 (ridge) to 1 (lasso).
    loss_kwargs : dict, optional
        The arguments `reduce` and `sign` of `MSELoss`.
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
    exact_finish : bool, default=True
        Whether `Trainer.fit` ends with the exact solve. False keeps the optimizer's weights.
    standardize : bool, default=False
        Whether to penalize the coefficients as if each feature had unit variance.
    penalty_factor : float or array-like of shape (in_features,), optional
        Penalty multiplier of each feature. 0 leaves it unpenalized, and infinity excludes it.
    lower, upper : float or array-like of shape (in_features,), optional
        Bounds on the coefficients, with `lower <= 0 <= upper`.
    joint : bool, default=False
        Whether all outputs select the same features, or the same groups.
    feature_groups : array-like of shape (in_features,) or dict, optional
        Features that are selected together, as in the group lasso: a label for each feature, or a
        dict from each label to its feature indices.
    within_group_ratio : float, default=0.0
        Weight of the L1 norm against the groups' norms, from 0 (whole groups) to 1 (no groups).

    Attributes
    ----------
    weight : Tensor of shape (out_features, in_features)
        Coefficients `W`.
    bias : Tensor of shape (out_features,) or None
        Intercepts `b`.
    gap : float or None
        Duality gap of the last exact solve, or None if the weights or the objective have changed.
    model : nn.Sequential
        Container of the layer: `model[0]`, or `model[key]` if a dict was passed.
    loss_fn : MSELoss
        The squared error, of which the objective uses half.
    feature_names : tuple of str or None
        Column names of the last fitted table, by which later tables are reordered.
    is_trained : bool
        True after fitting, training or loading a trained checkpoint. It can be set.

    Examples
    --------
    >>> X = [[0.0, 1.0], [1.0, 0.0], [2.0, 1.0]]
    >>> module = ElasticLinear(model=nn.Linear(2, 1), alpha=0.5, l1_ratio=1.0)
    >>> module.fit(X, [0.0, 2.0, 4.0]).weight.tolist()
    [[1.25, 0.0]]
    """

    def __init__(
        self,
        *,
        model: ModelType | layer.LayerDescription,
        alpha: float = 1.0,
        l1_ratio: float = DEFAULT_L1_RATIO,
        loss_kwargs: dict[str, Any] | None = None,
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
    ) -> None:
        super().__init__(
            model=model,
            family=GAUSSIAN,
            loss_fn=MSELoss(**validate_kwargs("loss_kwargs", loss_kwargs)),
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

    def validate_solvable(self) -> None:
        if not isinstance(self.loss_fn, MSELoss):
            raise build_unsolvable_error(
                f"loss_fn must be an MSELoss, not {type(self.loss_fn).__name__}."
            )
        if self.loss_fn.sign <= 0:
            raise build_unsolvable_error(f"loss_fn.sign must be positive, not {self.loss_fn.sign}.")
        super().validate_solvable()

    def _create_reference_loss(self) -> nn.Module:
        return MSELoss(self.loss_fn.reduce, self.loss_fn.sign)

    def _get_loss_scale(self, statistics: SummaryStatistics) -> float:
        total_weight = statistics.total_weight if self.loss_fn.reduce == "sum" else 1.0
        return float(self.loss_fn.sign * total_weight)

    def _name_metrics(self, deviance: float, score: float, accuracy: float) -> dict[str, float]:
        return {"loss": deviance, "mse": deviance, "r2": score}

    def get_objective_arguments(self) -> dict[str, Any]:
        attributes = vars(self.loss_fn).items()
        loss_kwargs = {name: value for name, value in attributes if name in ("reduce", "sign")}
        return super().get_objective_arguments() | {"loss_kwargs": loss_kwargs}
