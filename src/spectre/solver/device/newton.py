"""Batched Newton steps: on the supports, and on the unpenalized coefficients alone."""

lazy import torch

from spectre.runtime.threads import raise_if_cancelled, split_range
from spectre.solver.device.certificate import Accuracy, compute_certificate
from spectre.solver.device.loss import (
    STEP_OVERHEAD,
    BatchLoss,
    LossScales,
    Point,
    Tensor,
    append_intercept,
    find_fit_maxima,
)
from spectre.solver.device.penalty import BatchPenalty

# The elements that the Hessians of one task may need in all folds, and those solved together.
_MAX_BATCH_SIZE = 2**26
# This fraction of the diagonal keeps dependent features, and a multinomial's intercepts, solvable.
_DAMPING = 1e-10
# A batched factorization runs this much slower than a matrix product.
_FACTOR_SLOWDOWN = 10.0
_MAX_BACKTRACKS, _MAX_UNPENALIZED_STEPS = 8, 50


def fits_in_batch(loss: BatchLoss, coef: Tensor, feature_count: int) -> bool:
    size = coef.shape[2] * (feature_count + 1)
    return len(coef) * loss.count_hessian_elements(size) <= _MAX_BATCH_SIZE


def estimate_step_cost(loss: BatchLoss, fit_count: int, size: int) -> float:
    fit_cost = loss.estimate_hessian_cost(size) + _FACTOR_SLOWDOWN * size**3 / 6
    return 4 * STEP_OVERHEAD + fit_count * fit_cost


def take_step(
    loss: BatchLoss, penalty: BatchPenalty, point: Point, features: Tensor, roundoff: Tensor
) -> Point:
    """Move the differentiable coefficients of `features` and the intercepts, with a line search."""
    coef, columns = point.coef, append_intercept(features, point.coef.shape[3] - 1)
    direction, size = torch.zeros_like(coef), coef.shape[2] * len(columns)
    tasks = torch.arange(coef.shape[1], device=coef.device)
    for part in split_range(
        len(tasks),
        len(coef) * len(tasks) * loss.count_hessian_elements(size) // _MAX_BATCH_SIZE + 1,
    ):
        raise_if_cancelled()
        hessian = loss.select_tasks(tasks[part]).compute_hessian(coef[:, part], features)
        restricted = penalty.select_tasks(tasks[part]).select_features(features)
        values = (tensor[:, part][..., columns] for tensor in (coef, point.negative_gradient))
        direction[:, part, :, columns] = _solve_systems(hessian, restricted, *values)

    return _search_line(loss, penalty, point, direction, roundoff)


def _search_line(
    loss: BatchLoss, penalty: BatchPenalty, point: Point, direction: Tensor, roundoff: Tensor
) -> Point:
    """Return the best point at the first step length that descends, or at the first zero.

    A coefficient that changes sign either stops at zero, or passes it, which preserves the
    cancellation among correlated features.
    """
    coef, objective = point.coef, point.value + penalty.compute_value(point.coef) + roundoff
    is_pending = torch.ones_like(roundoff, dtype=torch.bool)

    def try_step(length: Tensor, stops_at_zero: bool) -> Tensor:
        nonlocal point, objective
        trial_coef = penalty.clip_coef(coef + length * direction)
        if stops_at_zero:
            trial_coef = trial_coef * penalty.find_aligned_coef(trial_coef, coef) + 0.0
        trial = loss.evaluate_coef(trial_coef)
        value = trial.value + penalty.compute_value(trial_coef)
        is_better = is_pending & (value <= objective)
        point, objective = point.replace_fits(is_better, trial), value.where(is_better, objective)
        return is_better

    is_shrinking = (penalty.l1_weights > 0) & (coef * direction < 0)
    first_zero = -find_fit_maxima(torch.where(is_shrinking, coef / direction, -torch.inf))
    if has_crossing := bool((first_zero < 1).any()):
        try_step((first_zero * (1 + 1e-12)).clamp(max=1), True)
    for index in range(_MAX_BACKTRACKS):
        has_descended = try_step(4.0**-index, True)
        if has_crossing:
            has_descended |= try_step(4.0**-index, False)
        if not (is_pending := is_pending & ~has_descended).any():
            break
    return point


def _solve_systems(
    hessian: Tensor, penalty: BatchPenalty, coef: Tensor, gradient: Tensor
) -> Tensor:
    """Return the Newton direction of `coef`, which is zero where the penalty has no derivative."""
    subgradient, ridge, is_smooth = penalty.compute_derivatives(coef)
    diagonal = hessian.diagonal(dim1=2, dim2=3) + ridge.flatten(2)
    scales = torch.where(is_smooth.flatten(2) & (diagonal > 0), diagonal.rsqrt(), 0.0)
    system = hessian * scales[..., None] * scales[..., None, :]
    system.diagonal(dim1=2, dim2=3).fill_(1 + _DAMPING)
    if penalty.labels is not None:
        system += penalty.compute_coupling(coef) * scales[..., None] * scales[..., None, :]
    factor, status = torch.linalg.cholesky_ex(system)
    right_sides = (scales * (gradient - subgradient).flatten(2))[..., None]
    solution = torch.linalg.solve_triangular(factor, right_sides, upper=False)
    solution = torch.linalg.solve_triangular(factor.mT, solution, upper=True)[..., 0] * scales
    return torch.where((status == 0)[..., None] & solution.isfinite(), solution, 0.0).view(
        coef.shape
    )


def solve_unpenalized(
    loss: BatchLoss, penalty: BatchPenalty, point: Point, scales: LossScales, roundoff: Tensor
) -> Point:
    """Minimize over the intercepts and the unpenalized features, to round-off."""
    is_free = (penalty.is_allowed & ~penalty.is_penalized).any(dim=0).flatten()
    features, accuracy = is_free[:-1].nonzero()[:, 0], Accuracy(0.0, False)
    if not fits_in_batch(loss, point.coef, len(features)):
        return point
    for _ in range(_MAX_UNPENALIZED_STEPS):
        certificate = compute_certificate(point, penalty, scales, loss.is_quadratic, accuracy)
        if certificate.is_feasible.all():
            break
        point, previous = take_step(loss, penalty, point, features, roundoff), point
        if not ((point.coef != previous.coef) & ~certificate.is_feasible).any():
            break
    return point
