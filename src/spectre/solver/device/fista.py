"""Accelerated proximal gradient steps on a batch of fits. No step waits for the device."""

from collections.abc import Callable
from typing import NamedTuple

lazy import torch

from spectre.solver.device.loss import Point, Tensor, multiply_gram, sum_fits
from spectre.solver.device.penalty import BatchPenalty

# A fit's curvature bound decays by the first factor in each step. Where a step finds more
# curvature, the bound becomes the second factor times that, but grows by at most the third.
_DECAY, _SAFETY_FACTOR, _MAX_GROWTH = 0.97, 1.2, 8.0

type Evaluator = Callable[[Tensor], Point]


class Metric(NamedTuple):
    """The quadratic form whose multiple a step takes for the Hessian."""

    output_scales: Tensor
    """(F, 1, k, 1): each output's relative curvature."""
    diagonal: Tensor
    """(F, 1, k, s + 1), from `pool_curvatures`."""
    gram: Tensor | None = None
    """(F, s + 1, s + 1): if given, it replaces `diagonal`, and a step is an inner solve."""
    inner_step_count: int = 0

    def multiply_step(self, step: Tensor) -> Tensor:
        if self.gram is None:
            return self.diagonal * step
        return self.output_scales * multiply_gram(step, self.gram)


class FistaState(NamedTuple):
    """The best point of each fit, with the extrapolation that its next step starts from."""

    coef: Tensor
    value: Tensor
    negative_gradient: Tensor
    objective: Tensor
    search_coef: Tensor
    search_gradient: Tensor
    """Extrapolated too, which is exact for the squared loss and saves a pass for any other."""
    momentum_count: Tensor
    lipschitz: Tensor
    """The multiple of the metric that bounds the local curvature."""
    inner_lipschitz: Tensor
    roundoff: Tensor
    """The increase of the objective that counts as round-off."""

    @classmethod
    def from_point(
        cls, point: Point, penalty: BatchPenalty, bounds: tuple[Tensor, Tensor], roundoff: Tensor
    ) -> FistaState:
        objective = point.value + penalty.compute_value(point.coef)
        lipschitz, inner_lipschitz = (bound.expand_as(objective) for bound in bounds)
        search, counts = (point.coef, point.negative_gradient), torch.zeros_like(objective)
        return cls(*point, objective, *search, counts, lipschitz, inner_lipschitz, roundoff)

    @property
    def point(self) -> Point:
        return Point(*self[:3])

    def select_tasks(self, tasks: Tensor) -> FistaState:
        return FistaState(*(tensor[:, tasks] for tensor in self))


def take_step(
    state: FistaState, evaluate: Evaluator, penalty: BatchPenalty, metric: Metric
) -> FistaState:
    """Take one step. A fit restarts its momentum if that ascends, and never gets worse."""
    lipschitz, inner_lipschitz = state.lipschitz, state.inner_lipschitz
    if metric.gram is None:
        curvatures = lipschitz * metric.diagonal
        linear = torch.addcmul(state.search_gradient, curvatures, state.search_coef)
        coef = penalty.apply_prox(linear, curvatures)
    else:
        coef, inner_lipschitz = _minimize_model(state, penalty, metric)
    trial = evaluate(coef)
    objective, step = trial.value + penalty.compute_value(coef), coef - state.search_coef
    is_accepted, product = objective <= state.objective + state.roundoff, metric.multiply_step(step)
    change = state.search_gradient - trial.negative_gradient
    curvature = sum_fits(change * step) / sum_fits(product * step)
    is_too_long = (curvature > lipschitz) | ~(is_accepted | (state.momentum_count > 0))
    raised = torch.fmin(_SAFETY_FACTOR * curvature, _MAX_GROWTH * lipschitz)
    raised = torch.maximum(raised, _SAFETY_FACTOR * lipschitz)
    point = state.point.replace_fits(is_accepted, trial)
    counts = (state.momentum_count + 1) * (sum_fits(product * (point.coef - state.coef)) > 0)
    weights = 1 + counts / (counts + 3)
    return FistaState(
        *point,
        torch.where(is_accepted, objective, state.objective),
        torch.lerp(state.coef, point.coef, weights),
        torch.lerp(state.negative_gradient, point.negative_gradient, weights),
        counts,
        torch.where(is_too_long, raised, _DECAY * lipschitz),
        inner_lipschitz,
        state.roundoff,
    )


def _minimize_model(
    state: FistaState, penalty: BatchPenalty, metric: Metric
) -> tuple[Tensor, Tensor]:
    """Descend on the quadratic model in the Gram matrix, and return its curvature bound too."""

    def evaluate_model(coef: Tensor) -> Point:
        step = coef - state.search_coef
        gradient = state.search_gradient - state.lipschitz * metric.multiply_step(step)
        return Point(coef, -0.5 * sum_fits(step * (state.search_gradient + gradient)), gradient)

    start, bound = evaluate_model(penalty.clip_coef(state.search_coef)), state.inner_lipschitz
    inner = FistaState.from_point(start, penalty, (state.lipschitz * bound, bound), state.roundoff)
    for _ in range(metric.inner_step_count):
        inner = take_step(inner, evaluate_model, penalty, metric._replace(gram=None))
    return inner.coef, inner.lipschitz / state.lipschitz
