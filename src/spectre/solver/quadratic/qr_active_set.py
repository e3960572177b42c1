"""An active-set Newton method that factors by QR, and so never squares the condition number."""

from dataclasses import dataclass

import numpy as np
lazy from scipy.linalg import cho_solve

from spectre.penalties.bounds import clip_to_bounds, is_interior
from spectre.runtime.threads import raise_if_cancelled
from spectre.runtime.types import BoolArray, FloatArray, IndexArray

# The Python overhead of one Newton step, in the unit of a cubed system size.
_STEP_OVERHEAD = 5e6
_MAX_BACKTRACKS = 30


def _invert_positive(values: FloatArray) -> FloatArray:
    return np.asarray(1 / np.where(values > 0, values, np.inf))


@dataclass
class QRActiveSetSolver:
    """Damped active-set Newton on the coefficients (k, s) of standardized features.

    The first three fields are those of `NormTerms`, and a group spans all k outputs.
    """

    l1_weights: FloatArray
    norm_scales: FloatArray
    labels: IndexArray
    l2_weights: FloatArray
    bounds: FloatArray
    gram_root: FloatArray
    damping: float
    roundoff: float
    """A KKT violation below this counts as zero."""
    coef: FloatArray
    negative_gradient: FloatArray

    def minimize_objective(self, max_cost: float) -> float:
        """Update `coef`, sum the unrounded steps in `total_step`, and return the cost."""
        self.total_step = np.zeros(self.coef.shape)
        cost, is_blocked, has_stalled = 0.0, True, False
        for _ in range(50 + 10 * self.coef.size):
            raise_if_cancelled()
            has_entered = not is_blocked and self._add_worst_violator()
            if (has_stalled and not has_entered) or cost > max_cost:
                break
            is_active = self._get_active_mask()
            cost += _STEP_OVERHEAD + float(np.count_nonzero(is_active)) ** 3
            gradient = self._compute_objective_descent() * is_active
            has_stalled, is_blocked = True, False
            if np.abs(gradient).max() > self.roundoff:
                direction = self._compute_newton_direction(gradient, is_active)
                has_moved, is_blocked = self._search_line(direction)
                # Without norms the objective is quadratic here, so one step is exact.
                has_stalled = not is_blocked and not (has_moved and self.norm_scales.any())
        return cost

    def _sum_groups(self, values: FloatArray) -> FloatArray:
        """Return the sum of `values` (k, s) over each feature's group, (s,)."""
        return np.asarray(np.bincount(self.labels, values.sum(axis=0))[self.labels])

    def _compute_norms(self, coef: FloatArray) -> FloatArray:
        return np.sqrt(self._sum_groups((self.norm_scales * coef) ** 2))

    def _get_active_mask(self) -> BoolArray:
        """(k, s): where the objective is differentiable."""
        is_smooth = (self._compute_norms(self.coef) > 0) | (self.norm_scales == 0)
        is_smooth = is_smooth & ((self.coef != 0) | (self.l1_weights == 0))
        return np.asarray(is_interior(self.coef, self.bounds) & is_smooth)

    def _compute_ridge_weights(self) -> FloatArray:
        inverse_norms = _invert_positive(self._compute_norms(self.coef))
        return self.l2_weights + self.norm_scales * (self.norm_scales * inverse_norms)

    def _compute_objective_descent(self) -> FloatArray:
        """Return the negative gradient of the terms of the objective that have one."""
        penalty_gradient = self._compute_ridge_weights() * self.coef
        return self.negative_gradient - penalty_gradient - self.l1_weights * np.sign(self.coef)

    def _add_worst_violator(self) -> bool:
        """Take a descent step on the group that most violates a bound's or zero's KKT condition."""
        (lower, upper), descent = self.bounds.T, self._compute_objective_descent()
        is_outward = ((self.coef <= lower) & (descent < 0)) | ((self.coef >= upper) & (descent > 0))
        excess = np.maximum(np.abs(descent) - self.l1_weights * (self.coef == 0), 0.0)
        descent = np.copysign(excess, descent) * ~(self._get_active_mask() | is_outward)
        is_zero = (self._compute_norms(self.coef) == 0) & (self.norm_scales > 0)
        direction = descent / np.where(is_zero, self.norm_scales, 1.0) ** 2
        direction *= _invert_positive(np.sqrt(self._sum_groups(direction * direction)))
        violations = self._sum_groups(descent * direction) - is_zero * self._compute_norms(
            direction
        )
        ridge_curvatures = self._sum_groups(self._compute_ridge_weights() * direction * direction)
        j = int(
            np.argmax((violations > self.roundoff) * violations / np.sqrt(1 + ridge_curvatures))
        )
        if violations[j] <= self.roundoff:
            return False
        direction *= self.labels == self.labels[j]
        curvature = max(np.square(direction @ self.gram_root.T).sum(), 1.0) + ridge_curvatures[j]
        step = direction * (violations[j] / curvature)
        self._take_step(*self._truncate_step(step, min(1.0, self._compute_max_lengths(step).min())))
        return True

    def _compute_newton_direction(self, gradient: FloatArray, is_active: BoolArray) -> FloatArray:
        outputs, features = is_active.nonzero()
        blocks = [self.gram_root[:, features] * (outputs == i) for i in range(len(self.coef))]
        blocks.append(np.diag(np.sqrt(self.l2_weights[features] + self.damping)))
        if self.norm_scales.any():  # A norm's Hessian is the projection `I − uuᵀ` over the norm.
            inverse_norms = _invert_positive(self._compute_norms(self.coef))
            units = self.norm_scales * self.coef * inverse_norms
            block = (
                -units[..., None]
                * units[is_active]
                * (self.labels[:, None] == self.labels[features])
            )
            block[outputs, features, np.arange(len(features))] += 1.0
            block *= (self.norm_scales * np.sqrt(inverse_norms))[features]
            blocks.append(block.reshape(-1, len(features)))
        direction = np.zeros(self.coef.shape)
        factor = np.linalg.qr(np.vstack(blocks), mode="r")
        direction[is_active] = cho_solve((factor, False), gradient[is_active])
        return direction

    def _compute_max_lengths(self, direction: FloatArray) -> FloatArray:
        """(2, k, s): the step lengths to each coefficient's bound, and to a zero of its norms."""
        coef, norms = self.coef, self._compute_norms(self.coef)
        targets = np.where(direction > 0, self.bounds[:, 1], self.bounds[:, 0]) - coef
        shrinkage = -self._sum_groups(self.norm_scales**2 * direction * coef)
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            to_bounds = np.where(direction != 0, targets / direction, np.inf)
            is_shrinking = (self.l1_weights > 0) & (np.sign(coef) * direction < 0)
            to_zero = np.where(is_shrinking, -coef / direction, np.inf)
            to_group_zero = np.where(shrinkage > 0, norms * norms / shrinkage, np.inf)
        return np.stack([to_bounds, np.minimum(to_zero, to_group_zero)])

    def _truncate_step(self, direction: FloatArray, length: float) -> tuple[FloatArray, FloatArray]:
        """Return the new coefficients and the step, exact where they reach a bound or zero."""
        is_at_bound, is_at_zero = self._compute_max_lengths(direction) <= length
        targets = np.where(direction > 0, self.bounds[:, 1], self.bounds[:, 0])
        coef = np.where(is_at_bound, targets, self.coef + length * direction)
        coef = clip_to_bounds(np.where(is_at_zero, 0.0, coef), self.bounds)
        return coef, np.where(is_at_bound | is_at_zero, coef - self.coef, length * direction)

    def _search_line(self, direction: FloatArray) -> tuple[bool, bool]:
        """Return whether a step lowered the objective, and whether a bound or zero ended it."""
        max_length = float(self._compute_max_lengths(direction).min())
        length = min(1.0, max_length)
        for _ in range(_MAX_BACKTRACKS):
            coef, step = self._truncate_step(direction, length)
            inverse_sums = _invert_positive(
                self._compute_norms(self.coef) + self._compute_norms(coef)
            )
            weights = self.l1_weights * _invert_positive(np.abs(self.coef) + np.abs(coef))
            weights += self.norm_scales**2 * inverse_sums + self.l2_weights / 2
            change = np.square(step @ self.gram_root.T).sum() / 2
            if change + np.vdot(weights, step * (2 * self.coef + step)) <= np.vdot(
                step, self.negative_gradient
            ):
                self._take_step(coef, step)
                return True, length == max_length
            length /= 2
        return False, False

    def _take_step(self, coef: FloatArray, step: FloatArray) -> None:
        self.coef = coef
        self.total_step += step
        self.negative_gradient -= step @ self.gram_root.T @ self.gram_root
