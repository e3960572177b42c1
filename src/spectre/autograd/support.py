"""The part of implicit differentiation that depends on the loss: its gradient and its Hessian."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from spectre.autograd.hessian import Hessian, LikelihoodHessian
from spectre.autograd.penalty_terms import Coupling, PenaltyTerms
from spectre.families.base import Family
from spectre.penalties.bounds import is_interior
from spectre.runtime.types import FloatArray


class _BackwardLinearMap(torch.autograd.Function):
    """Returns zeros, but has a symmetric linear map as its Jacobian in the backward pass."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, linear_map: Any) -> Tensor:
        ctx.linear_map = linear_map
        return torch.zeros_like(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "spectre.fit supports first derivatives only. Omit create_graph=True."
            )
        return ctx.linear_map(gradient), None


def _apply_in_backward(values: Tensor, linear_map: Any) -> Tensor:
    return _BackwardLinearMap.apply(values, linear_map)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Support(ABC):
    """The problem restricted to its active features, with `X` centered if there is an intercept."""

    family: Family
    X: Tensor
    y: Tensor
    offset: Tensor | float
    normalized_weights: Tensor
    """(n, 1): the row weights divided by their sum."""
    bounds: FloatArray
    """(s, 2), or empty if there are none."""
    differentiable_bounds: tuple[Tensor | None, Tensor | None]
    """The lower and upper bounds, (s,); None for one that requires no gradient."""
    fits_intercept: bool

    @abstractmethod
    def _add_implicit_gradient(
        self,
        coef: Tensor,
        intercept: Tensor,
        penalty_gradient: Tensor,
        curvature: tuple[Tensor, Tensor, Coupling | None],
        is_penalized: bool,
    ) -> tuple[Tensor, Tensor]:
        """Return the solution with the graph of its KKT conditions.

        `curvature` holds the arguments `ridge`, `is_free` and `coupling` of `Hessian`.
        """

    def attach_graph(
        self,
        solution: FloatArray,
        intercept: Tensor,
        is_active: Any,
        penalty: PenaltyTerms | None,
    ) -> tuple[Tensor, Tensor]:
        """Return `solution` (k, s) and the `intercept` (k,) of `X` as differentiable tensors.

        They are optimal for the given penalty. A coefficient is free if `is_active` (k, s) and
        strictly within its bounds.
        """
        coef = constant_coef = self.X.new_tensor(solution)
        for side, bound in enumerate(self.differentiable_bounds):
            if bound is not None:
                is_at_bound = constant_coef == constant_coef.new_tensor(self.bounds[:, side])
                coef = torch.where(is_at_bound, bound, coef)
        is_free = torch.tensor(is_active & is_interior(solution, self.bounds), device=coef.device)
        zeros = coef.new_zeros(coef.shape[1])
        gradient, ridge, coupling = (penalty or PenaltyTerms(zeros, zeros)).compute_derivatives(
            coef
        )
        return self._add_implicit_gradient(
            coef, intercept, gradient, (ridge, is_free, coupling), penalty is not None
        )


class LeastSquaresSupport(Support):
    """Centering eliminates the intercept, and all outputs share one Gram matrix."""

    def _compute_negative_gradient(self, coef: Tensor, y: Tensor | float) -> Tensor:
        """Compute `(y − X coefᵀ)ᵀ diag(normalized_weights) X`, (k, s)."""
        return (self.normalized_weights * (y - self.X @ coef.T)).T @ self.X

    def _add_implicit_gradient(
        self,
        coef: Tensor,
        intercept: Tensor,
        penalty_gradient: Tensor,
        curvature: tuple[Tensor, Tensor, Coupling | None],
        is_penalized: bool,
    ) -> tuple[Tensor, Tensor]:
        y, constant_coef = self.y - self.offset, coef.detach()
        intercept = (self.normalized_weights * y).sum(dim=0) * self.fits_intercept
        kkt_residual = self._compute_negative_gradient(coef, y - intercept) - penalty_gradient
        hessian = Hessian(self.X.detach(), self.normalized_weights.detach(), *curvature)
        coef = coef + _apply_in_backward(kkt_residual, hessian.solve_min_norm)
        if not is_penalized and hessian.is_singular():
            # The minimum-norm solution stays in the row space of X, which itself depends on X.
            preimage = hessian.solve_min_norm(constant_coef)
            row_space_coef = -self._compute_negative_gradient(preimage, 0.0)
            coef = coef + _apply_in_backward(row_space_coef, hessian.project_to_null_space)
        return coef, intercept


class LikelihoodSupport(Support):
    """The intercept is one more coefficient, and the Hessian is that of the family's loss."""

    def _add_implicit_gradient(
        self,
        coef: Tensor,
        intercept: Tensor,
        penalty_gradient: Tensor,
        curvature: tuple[Tensor, Tensor, Coupling | None],
        is_penalized: bool,
    ) -> tuple[Tensor, Tensor]:
        X = torch.nn.functional.pad(self.X, (0, 1), value=1.0)
        values = torch.cat([coef, intercept[:, None]], dim=1)
        linear_predictor = X @ values.T + self.offset
        gradient = self.normalized_weights * self.family.compute_gradient(self.y, linear_predictor)
        kkt_residual = -gradient.T @ X - torch.nn.functional.pad(penalty_gradient, (0, 1))
        features, target, weights, predictor = (
            tensor.numpy(force=True)
            for tensor in (X, self.y, self.normalized_weights[:, 0], linear_predictor)
        )
        hessian = LikelihoodHessian(
            self.family, features, target, weights, predictor, *curvature, self.fits_intercept
        )
        values = values + _apply_in_backward(kkt_residual, hessian.solve_min_norm)
        return values[:, :-1], values[:, -1]
