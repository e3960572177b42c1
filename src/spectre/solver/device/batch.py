"""The solve of one batch: descend on a shared working set, certify on all features, and repeat."""

from dataclasses import dataclass, field
from typing import NamedTuple

lazy import torch

from spectre.runtime import progress
from spectre.runtime.threads import raise_if_cancelled
from spectre.runtime.types import EPS
from spectre.solver.device import fista, newton
from spectre.solver.device.certificate import Accuracy, compute_certificate
from spectre.solver.device.fista import FistaState, Metric
from spectre.solver.device.loss import (
    STEP_OVERHEAD,
    BatchLoss,
    GramLoss,
    LossScales,
    Point,
    Tensor,
    append_intercept,
    find_support,
)
from spectre.solver.device.penalty import BatchPenalty
from spectre.solver.screening import ADD_THRESHOLD

# A working set may double, or gain this many features. With this fraction of them it takes all.
_MIN_GROWTH, _MIN_COMPLETE_FRACTION = 512, 0.5
# The tolerance of a round whose working set is known to be too small.
_COARSE_TOL = 1e-2
# A round aims at this fraction of the error that is allowed. The fraction shrinks by the second
# factor after a round that failed although no feature was missing.
_ERROR_MARGIN, _TIGHTENING = 0.7, 0.2
# The rounds in all, those that may prune, and those that may fail without a missing feature.
_MAX_ROUNDS, _MAX_PRUNING_ROUNDS, _MAX_FAILED_ROUNDS = 60, 20, 5
# The steps of a round after which its unsolved fits are left to the host's solver.
_MAX_STEPS = 4000
# The steps between two checks: where they cost about as much as their launches, and else.
_LONG_INTERVAL, _SHORT_INTERVAL = 10, 2
# Newton steps get this fraction of the cost of descent, in runs of up to this many.
_NEWTON_COST_FRACTION, _NEWTON_RUN_LENGTH = 0.5, 4


class BatchResult(NamedTuple):
    coef: Tensor
    gap: Tensor
    objective: Tensor
    is_solved: Tensor


@dataclass
class BatchSolver:
    """Solves the batches of one path, and keeps the curvature bounds from one to the next."""

    accuracy: Accuracy
    output_scales: Tensor
    """See `Metric`."""
    _bounds: dict[bool, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """By whether the metric is diagonal."""

    def solve_batch(self, loss: BatchLoss, penalty: BatchPenalty, coef: Tensor) -> BatchResult:
        """Solve from `coef`. A task leaves the batch once it is solved in all folds."""
        zeros, tasks = (
            coef.new_zeros((*coef.shape[:2], 1, 1)),
            torch.arange(coef.shape[1], device=coef.device),
        )
        result = BatchResult(coef.clone(), zeros, zeros.clone(), zeros > 0)
        is_included = torch.zeros(coef.shape[3] - 1, dtype=torch.bool, device=coef.device)
        failed_count, has_stalled, is_coarse = 0, False, True
        for round_index in range(_MAX_ROUNDS):
            progress.advance_progress(0)
            point, scales = loss.evaluate_coef(coef), loss.measure_scales(coef)
            certificate = compute_certificate(
                point, penalty, scales, loss.is_quadratic, self.accuracy
            )
            values = coef, certificate.gap, certificate.objective, certificate.is_solved
            for destination, source in zip(result, values, strict=True):
                destination[:, tasks] = source
            is_pending = ~certificate.is_solved & certificate.is_resolved
            indices = is_pending.any(dim=0).flatten().nonzero()[:, 0]
            if not len(indices):
                break
            tasks, loss = tasks[indices], loss.select_tasks(indices)
            penalty, point = penalty.select_tasks(indices), point.select_tasks(indices)
            scales = scales.select_tasks(indices)
            was_coarse = is_coarse
            is_included, missing_count, is_coarse = _screen_features(
                penalty,
                point,
                is_included,
                round_index < _MAX_PRUNING_ROUNDS,
                isinstance(loss, GramLoss),
            )
            failed_count += not (missing_count or was_coarse)
            if not missing_count and (has_stalled or failed_count > _MAX_FAILED_ROUNDS):
                break
            accuracy = (
                Accuracy(max(_COARSE_TOL, self.accuracy.tol), False) if is_coarse else self.accuracy
            )
            max_error = _ERROR_MARGIN * _TIGHTENING**failed_count
            coef, has_stalled = self._solve_working_set(
                loss, penalty, point, scales, is_included.nonzero()[:, 0], accuracy, max_error
            )
        return result

    def _solve_working_set(
        self,
        loss: BatchLoss,
        penalty: BatchPenalty,
        point: Point,
        scales: LossScales,
        features: Tensor,
        accuracy: Accuracy,
        max_error: float,
    ) -> tuple[Tensor, bool]:
        """Return the new coefficients of all features, and whether any fit was left unsolved."""
        coef, columns = (
            torch.zeros_like(point.coef),
            append_intercept(features, point.coef.shape[3] - 1),
        )
        if len(columns) < coef.shape[3]:
            loss, penalty = loss.select_features(features), penalty.select_features(features)
            point = Point(
                point.coef[..., columns], point.value, point.negative_gradient[..., columns]
            )
        roundoff = estimate_objective_roundoff(point, penalty, scales, loss.is_quadratic)
        diagonal = penalty.pool_curvatures(self.output_scales * penalty.column_norms**2)
        metric = Metric(self.output_scales, diagonal, *loss.build_metric() or ())
        initial_bounds = scales.total_curvature / coef.shape[2], torch.ones_like(roundoff)
        bounds = self._bounds.get(metric.gram is None, initial_bounds)
        state = FistaState.from_point(point, penalty, bounds, roundoff)
        point, has_stalled = self._descend(
            loss, penalty, metric, state, scales, accuracy, max_error
        )
        coef[..., columns] = newton.solve_unpenalized(loss, penalty, point, scales, roundoff).coef
        return coef, has_stalled

    def _descend(
        self,
        loss: BatchLoss,
        penalty: BatchPenalty,
        metric: Metric,
        state: FistaState,
        scales: LossScales,
        accuracy: Accuracy,
        max_error: float,
    ) -> tuple[Point, bool]:
        """Take steps until each task's error is at most `max_error`, or until the step limit."""
        result = Point(*(tensor.clone() for tensor in state.point))
        fold_count, task_count, output_count, _ = state.coef.shape
        tasks, step_count, budget = torch.arange(task_count, device=state.coef.device), 0, 0.0
        while step_count < _MAX_STEPS:
            fit_count = fold_count * len(tasks)
            step_cost = (1 + metric.inner_step_count) * STEP_OVERHEAD
            step_cost += fit_count * output_count * loss.estimate_cost()
            interval = _LONG_INTERVAL if step_cost < 4 * STEP_OVERHEAD else _SHORT_INTERVAL
            for _ in range(interval):
                raise_if_cancelled()
                state = fista.take_step(state, loss.evaluate_coef, penalty, metric)
            step_count, budget = (
                step_count + interval,
                budget + _NEWTON_COST_FRACTION * interval * step_cost,
            )
            if budget >= _NEWTON_RUN_LENGTH * newton.estimate_step_cost(loss, fit_count, 0):
                state, cost = _run_newton(loss, penalty, state, budget)
                budget -= cost
            certificate = compute_certificate(
                state.point, penalty, scales, loss.is_quadratic, accuracy
            )
            is_pending = ~(certificate.error <= max_error) & certificate.is_resolved
            indices = is_pending.any(dim=0).flatten().nonzero()[:, 0]
            if len(indices) < len(tasks) or step_count >= _MAX_STEPS:
                for destination, source in zip(result, state.point, strict=True):
                    destination[:, tasks] = source
                self._bounds[metric.gram is None] = (
                    state.lipschitz[:, -1:],
                    state.inner_lipschitz[:, -1:],
                )
                if not len(indices):
                    return result, False
                tasks, loss = tasks[indices], loss.select_tasks(indices)
                penalty, state = penalty.select_tasks(indices), state.select_tasks(indices)
                scales = scales.select_tasks(indices)
        return result, True


def estimate_objective_roundoff(
    point: Point, penalty: BatchPenalty, scales: LossScales, is_quadratic: bool
) -> Tensor:
    """Return the round-off in the difference of two objectives."""
    magnitude = point.value.abs() + penalty.compute_value(point.coef)
    return scales.roundoff + 16 * EPS * (magnitude + is_quadratic * scales.gradient_scale**2)


def _run_newton(
    loss: BatchLoss, penalty: BatchPenalty, state: FistaState, budget: float
) -> tuple[FistaState, float]:
    """Take Newton steps on the union of the supports if `budget` allows, and return their cost."""
    point, (fold_count, task_count, output_count, _) = state.point, state.coef.shape
    features = find_support(state.coef)
    size = output_count * (len(features) + 1)
    cost = _NEWTON_RUN_LENGTH * newton.estimate_step_cost(loss, fold_count * task_count, size)
    if cost > budget or not newton.fits_in_batch(loss, state.coef, len(features)):
        return state, 0.0
    for _ in range(_NEWTON_RUN_LENGTH):
        point = newton.take_step(loss, penalty, point, features, state.roundoff)
    bounds = state.lipschitz, state.inner_lipschitz
    return FistaState.from_point(point, penalty, bounds, state.roundoff), cost


def _screen_features(
    penalty: BatchPenalty, point: Point, was_included: Tensor, may_prune: bool, takes_all: bool
) -> tuple[Tensor, int, bool]:
    """Return the next working set, how many violators it gains, and whether any is left out."""

    def reduce_fits(values: Tensor) -> Tensor:
        return values.flatten(0, 2).amax(dim=0)[:-1]

    is_smooth = penalty.is_allowed & (penalty.l1_weights + penalty.norm_scales == 0)
    is_required = reduce_fits(penalty.sum_groups(point.coef.abs()) + is_smooth) > 0
    scores = reduce_fits(penalty.compute_scores(point.negative_gradient))
    is_included = is_required | (was_included & ((scores > ADD_THRESHOLD) | (not may_prune)))
    scores = scores * ~is_included
    counts = torch.stack([is_included.sum(), (scores > 1).sum()])
    size, violator_count = counts.tolist()
    limit = max(size, _MIN_GROWTH)
    if takes_all or size + min(violator_count, limit) > _MIN_COMPLETE_FRACTION * len(scores):
        return torch.ones_like(is_included), violator_count, False
    is_candidate = scores > ADD_THRESHOLD
    if limit < len(scores):  # The features of a group have one score, so they enter together.
        is_candidate &= scores >= scores.topk(limit).values[-1]
    return is_included | is_candidate, violator_count, violator_count > limit
