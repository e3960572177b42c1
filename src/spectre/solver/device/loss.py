"""The interface of a loss on a batch of fits, and its form for the squared loss.

A batch has F folds and A tasks. A task is an alpha and a set of k outputs that are solved together.
Coefficients are (F, A, k, s + 1), in float64. The last column is the intercept at the fold's means.
A value for each fit is (F, A, 1, 1).
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

lazy import torch

from spectre.runtime.types import EPS

type Tensor = Any

# Costs are in multiply-adds. A GPU performs this many while Python launches a step's kernels.
STEP_OVERHEAD = 5e9


def sum_fits(values: Tensor) -> Tensor:
    return values.sum(dim=(2, 3), keepdim=True)


def find_fit_maxima(values: Tensor) -> Tensor:
    return values.amax(dim=(2, 3), keepdim=True)


class Point(NamedTuple):
    coef: Tensor
    value: Tensor
    """The loss."""
    negative_gradient: Tensor

    def select_tasks(self, tasks: Tensor) -> Point:
        return Point(*(tensor[:, tasks] for tensor in self))

    def replace_fits(self, is_replaced: Tensor, other: Point) -> Point:
        return Point(*(torch.where(is_replaced, *pair) for pair in zip(other, self, strict=True)))


class LossScales(NamedTuple):
    """What a certificate needs to know about round-off, for each fit."""

    gradient_scale: Tensor
    """The largest negative gradient that a feature of norm 1 could have."""
    total_curvature: Tensor
    roundoff: Tensor
    """A bound on the error of the loss."""

    def select_tasks(self, tasks: Tensor) -> LossScales:
        return LossScales(*(tensor[:, tasks] for tensor in self))


class BatchLoss(ABC):
    is_quadratic: bool

    @abstractmethod
    def evaluate_coef(self, coef: Tensor) -> Point: ...

    @abstractmethod
    def measure_scales(self, coef: Tensor) -> LossScales: ...

    @abstractmethod
    def compute_hessian(self, coef: Tensor, features: Tensor) -> Tensor:
        """Return the Hessian (F, A or 1, k c, k c) in c columns: `features`, then the intercept."""

    @abstractmethod
    def select_tasks(self, tasks: Tensor) -> Self: ...

    @abstractmethod
    def select_features(self, features: Tensor) -> BatchLoss:
        """Return the loss of coefficients that are zero except at `features` and the intercept."""

    @abstractmethod
    def estimate_cost(self) -> float:
        """Return the cost of `evaluate_coef` for one output of one fit."""

    def estimate_hessian_cost(self, size: int) -> float:
        """Return the cost of one fit's Hessian in `size` coefficients."""
        return 0.0

    def count_hessian_elements(self, size: int) -> int:
        """Return the memory that such a Hessian takes to compute, in elements."""
        return size * size

    def build_metric(self) -> tuple[Tensor, int] | None:
        """Return Gram matrices in whose metric to take steps, and the iterations that each gets."""
        return None


def find_support(coef: Tensor) -> Tensor:
    """Return the indices of the features that are nonzero in any fit."""
    return (coef != 0).flatten(0, 2).any(dim=0)[:-1].nonzero()[:, 0]


def append_intercept(features: Tensor, feature_count: int) -> Tensor:
    """Return the indices `features`, followed by that of the intercept."""
    return torch.nn.functional.pad(features, (0, 1), value=feature_count)


def multiply_gram(coef: Tensor, gram: Tensor) -> Tensor:
    return (coef.flatten(1, 2) @ gram).view(coef.shape)


@dataclass(frozen=True)
class GramLoss(BatchLoss):
    """The squared loss of each fold's moments."""

    gram: Tensor
    """(F, s + 1, s + 1)"""
    xy_products: Tensor
    """(F, A, k, s + 1)"""
    y_squared_norms: Tensor
    """(F, A, 1, 1)"""
    moment_scales: Tensor
    """(F, 1, 1, s + 1): the size of the terms that were summed for each diagonal entry."""

    is_quadratic = True

    def evaluate_coef(self, coef: Tensor) -> Point:
        gradient = self.xy_products - multiply_gram(coef, self.gram)
        rss = self.y_squared_norms - sum_fits(coef * (self.xy_products + gradient))
        return Point(coef, 0.5 * rss, gradient)

    def measure_scales(self, coef: Tensor) -> LossScales:
        roundoff = 4 * EPS * (self.y_squared_norms + sum_fits(coef * coef * self.moment_scales))
        return LossScales(self.y_squared_norms.sqrt(), torch.ones_like(roundoff), roundoff)

    def compute_hessian(self, coef: Tensor, features: Tensor) -> Tensor:
        columns = append_intercept(features, coef.shape[3] - 1)
        block = self.gram[:, None, columns[:, None], columns]
        return embed_blocks(block[:, :, None].expand(-1, -1, coef.shape[2], -1, -1))

    def select_tasks(self, tasks: Tensor) -> Self:
        return replace(
            self,
            xy_products=self.xy_products[:, tasks],
            y_squared_norms=self.y_squared_norms[:, tasks],
        )

    def select_features(self, features: Tensor) -> BatchLoss:
        columns = append_intercept(features, self.gram.shape[1] - 1)
        gram, scales = self.gram[:, columns[:, None], columns], self.moment_scales[..., columns]
        return GramLoss(gram, self.xy_products[..., columns], self.y_squared_norms, scales)

    def estimate_cost(self) -> float:
        return float(self.gram.shape[1] ** 2)


def embed_blocks(blocks: Tensor) -> Tensor:
    """Return the block-diagonal matrices (..., k c, k c) of `blocks` (..., k, c, c)."""
    *batch_shape, output_count, size, _ = blocks.shape
    matrix = torch.diag_embed(blocks.movedim(-3, -1), dim1=-4, dim2=-2)
    return matrix.reshape(*batch_shape, output_count * size, output_count * size)
