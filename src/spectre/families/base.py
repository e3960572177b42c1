"""The interfaces of a family, and of its loss on a fixed set of rows."""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from spectre.matrix.block import FeatureBlock
from spectre.runtime.types import FloatArray, IndexArray

# The least mean that a link is applied to.
MIN_MEAN = 1e-300


class Response(NamedTuple):
    """Everything that the loss of n rows depends on, except the weights and the features."""

    y: FloatArray
    """(n, k): one indicator for each class if multinomial, and the event indicator for Cox."""
    offset: FloatArray | None = None
    """(n, k)"""
    intervals: FloatArray | None = None
    """(n, 3): for Cox, the start time, the stop time and the stratum index of each row."""

    def select_rows(self, rows: IndexArray | slice) -> Response:
        y, offset, intervals = (None if array is None else array[rows] for array in self)
        assert y is not None
        return Response(y, offset, intervals)

    def select_outputs(self, outputs: slice) -> Response:
        offset = None if self.offset is None else self.offset[:, outputs]
        return Response(self.y[:, outputs], offset, self.intervals)


@dataclass(frozen=True)
class Family(ABC):
    """A loss: half the weighted mean of the unit deviance `d(y, η)` at the linear predictor `η`.

    Arguments typed `Any` are NumPy arrays or tensors of shape (n, k), and are differentiable.
    """

    name: ClassVar[str]
    is_quadratic: ClassVar[bool] = False
    is_classification: ClassVar[bool] = False
    is_survival: ClassVar[bool] = False
    couples_outputs: ClassVar[bool] = False
    """Whether the outputs share one loss, so that they must be solved together."""
    target_requirement: ClassVar[str] = "finite"
    """The condition that `is_valid_target` tests, as it reads after "must be"."""

    def to_options(self) -> dict[str, Any]:
        """Return the options of `spectre.fit` that select this family, as built-in types."""
        return {"family": self.name, **asdict(self)}

    def is_valid_target(self, target: FloatArray) -> Any:
        return np.isfinite(target)

    def explain_degenerate_target(self, target_mean: FloatArray) -> str | None:
        """Return why no finite intercept fits a target with these means (k,), or None."""
        return None

    @abstractmethod
    def compute_deviance(self, target: Any, linear_predictor: Any) -> Any:
        """Return the unit deviances, which are zero for a perfect prediction."""

    @abstractmethod
    def compute_gradient(self, target: Any, linear_predictor: Any) -> Any:
        """Return the derivatives of `d / 2` with respect to `η`."""

    @abstractmethod
    def compute_curvature(self, target: Any, linear_predictor: Any) -> Any:
        """Return the second derivatives `h` of `d / 2`. Coupled outputs have `diag(h) − h hᵀ`."""

    def compute_loss_scale(self, target: Any) -> Any:
        """Return the size of the terms that cancel in `d / 2` of a good fit."""
        return target

    @abstractmethod
    def apply_link(self, mean: Any) -> Any:
        """Return the linear predictor of `mean`. It is finite at the edge of the range too."""

    @abstractmethod
    def apply_inverse_link(self, linear_predictor: Any) -> Any:
        """Return the predicted mean of the target."""

    def compute_probabilities(self, linear_predictor: Any) -> Any:
        """Return the probabilities of the classes along the last axis, which binomial adds."""
        raise ValueError(
            f"predict_proba needs family='binomial' or 'multinomial', not {self.name!r}."
        )

    def create_loss(self, response: Response, weights: FloatArray) -> RowLoss:
        """Bind the loss to rows with positive `weights` (n,), for the proximal Newton solver."""
        raise NotImplementedError(f"The {self.name} family has its own solvers.")


class Derivatives(NamedTuple):
    """The loss of m fits, and its derivatives with respect to the linear predictor."""

    loss: FloatArray
    """(m,): infinite where it overflows."""
    total_curvature: FloatArray
    """(m,): a positive number in proportion to the size of the Hessian."""
    residual: FloatArray
    """(m, k, n): the negative gradient."""
    curvature: FloatArray
    """(m, ...): the Hessian, in a form that only the loss reads."""


class RowHessian(NamedTuple):
    """The Hessian of one fit, as coordinate descent reads it."""

    diagonal: FloatArray
    """(k, n): the diagonal, or a bound on the Hessian if rows are coupled."""
    coupling: FloatArray
    """(k, n): outputs a and b of row i have the entry `−coupling[a, i] coupling[b, i]`. It is
    (0, n) if those entries are zero."""
    risk_sets: Any = None
    """If rows are coupled, the `RiskHessian` that gives exact products."""


class RowLoss(ABC):
    """`Σᵢ weightsᵢ d(yᵢ, ηᵢ) / 2` on n rows, for m fits at once. Its infimum is zero.

    Arrays over rows have the shape (m, k, n). A `curvature` of length 1 applies to all m fits.
    """

    roundoff_scale: float
    """The size of the terms that cancel in the loss of a good fit."""

    @abstractmethod
    def compute_derivatives(self, linear_predictor: FloatArray) -> Derivatives:
        """Evaluate the loss at `linear_predictor`, which includes the offset, and overwrite it."""

    @abstractmethod
    def multiply_hessian(self, curvature: FloatArray, vectors: FloatArray) -> FloatArray:
        """Return `H @ vectors`, of shape (m, k, n)."""

    @abstractmethod
    def get_row_hessian(self, curvature: FloatArray) -> RowHessian: ...

    @abstractmethod
    def compute_gram(
        self, curvature: FloatArray, block: FeatureBlock, outputs: IndexArray, columns: IndexArray
    ) -> FloatArray:
        """Return the Hessian of one fit in the coefficients `[outputs, columns]` of `block`.

        `outputs` is sorted.
        """

    @abstractmethod
    def build_dual_point(
        self, derivatives: Derivatives, curvature: FloatArray, step: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return `θ ≈ residual − H @ step`, and a bound (m,) on `loss(η) + loss*(−θ) + θ·η`.

        `η` is the point of `derivatives`, and `H` the Hessian of `curvature`. `θ` differs from
        that formula only where it must, to stay in the domain of the conjugate `loss*`.
        """
