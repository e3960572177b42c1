"""Newton steps by coordinate descent on the rows, with each fit's own Hessian."""

import numpy as np

from spectre.families.base import Derivatives, RowLoss
from spectre.matrix.sparse_kernels import SparseColumns
from spectre.matrix.sparse_products import COLUMN_COST
from spectre.penalties.bounds import is_interior
from spectre.penalties.kernels import scale_roundoff
from spectre.runtime.threads import raise_if_cancelled, run_parallel
from spectre.runtime.types import FloatArray, IndexArray
from spectre.solver.cost_model import KERNEL_COST_LIMIT
from spectre.solver.likelihood import row_descent, row_quadratic
from spectre.solver.likelihood.objective import Evaluation, WorkingSet
from spectre.solver.likelihood.steps import (
    Steps,
    StepSolver,
    StepTooSlowError,
    compute_curvature_floors,
    compute_inverse_root,
)

# Without an alternative, a step ends after this many sweeps, and the next one continues from it.
_MAX_SWEEPS = 2000
# A step reduces its gap by this factor, unless that ends within the second factor of `tol`.
_FORCING_FACTOR, _MIN_TRUNCATION = 0.02, 10.0
# The cost that a sweep has for each row of each output.
_ROW_COST = 12.0


def estimate_sweep_cost(working_set: WorkingSet) -> float:
    row_count = working_set.objective.model.statistics.row_count
    row_cost = _ROW_COST * working_set.shape[0] * row_count
    return 3 * working_set.entry_cost + 2 * COLUMN_COST * len(working_set.constrained) + row_cost


def build_row_model(
    working_set: WorkingSet,
    matrix: SparseColumns,
    loss: RowLoss,
    derivatives: Derivatives,
    coordinates: IndexArray,
) -> row_quadratic.RowModelArrays:
    """Return the quadratic model of one fit in the sorted `coordinates`, none an intercept."""
    objective, (outputs, columns) = (
        working_set.objective,
        np.divmod(coordinates, working_set.shape[1]),
    )
    model = row_quadratic.RowModelArrays(
        matrix,
        columns,
        outputs.searchsorted(np.arange(working_set.shape[0] + 1)),
        derivatives.residual[0],
        loss.get_row_hessian(derivatives.curvature),
        objective.fits_intercept or objective.family.is_survival,
        *np.empty((2, len(columns))),
    )
    row_quadratic.fill_curvatures(model)
    return model


class RowStepSolver(StepSolver):
    """Raises `StepTooSlowError` if a fit's steps need more than a finite `max_sweeps`."""

    def __init__(self, working_set: WorkingSet, max_sweeps: float) -> None:
        shard = working_set.objective.model.shard
        assert shard is not None
        self._working_set, self._remaining_sweeps = working_set, max_sweeps
        self._part = shard.get_all_rows(working_set.columns)
        self._matrix = self._part.block.to_sparse_columns()
        self._sweep_cost = estimate_sweep_cost(working_set)
        self.sweep_count = 0
        """The total so far."""

    def solve_models(
        self,
        fit_indices: IndexArray,
        fits: Evaluation,
        alphas: FloatArray,
        scales: FloatArray,
        tol: float,
    ) -> Steps:
        def solve_fit(index: int) -> tuple[FloatArray, float, bool, int]:
            return self._solve_model(fits.select_fits(slice(index, index + 1)), alphas[index], tol)

        cost = 10 * len(alphas) * self._sweep_cost
        results = run_parallel(solve_fit, range(len(alphas)), cost)
        targets, energies, truncations, sweep_counts = zip(*results, strict=True)
        self.sweep_count += sum(sweep_counts)
        self._remaining_sweeps -= max(sweep_counts)
        return Steps(np.concatenate(targets), np.array(energies), np.array(truncations))

    def _solve_model(
        self, fit: Evaluation, alpha: float, tol: float
    ) -> tuple[FloatArray, float, bool, int]:
        """Return the fields of `Steps` for one fit, and the number of sweeps."""
        working_set, part = self._working_set, self._part
        objective = working_set.objective
        derivatives = part.loss.compute_derivatives(part.compute_linear_predictor(fit.coef))
        curvature, residual = derivatives.curvature, derivatives.residual
        # Descent also visits the unpenalized features, which `_project_step` then solves exactly.
        is_feature = working_set.coordinates % working_set.shape[1] < working_set.shape[1] - 1
        coordinates, arrays = working_set.coordinates[is_feature], working_set.arrays
        if len(coordinates) > len(working_set.constrained):
            columns = coordinates % working_set.shape[1]
            arrays = objective.arrays.select_features(working_set.feature_indices[columns])
        model = build_row_model(working_set, self._matrix, part.loss, derivatives, coordinates)
        value = fit.objective.item()
        arrays = scale_roundoff(arrays, 2 * value * fit.total_curvature.item())
        coef, change = fit.coef.take(coordinates), np.zeros(residual.shape[1:])
        sweep_count, is_solved, gap = row_descent.run_sweeps(
            model, arrays, alpha, value, tol, coef, change, (0, 1)
        )
        # An inexact Newton method: a distant model is only worth solving in part.
        is_truncated = not is_solved and _FORCING_FACTOR * gap > _MIN_TRUNCATION * tol * value > 0
        if is_truncated:
            tol = _FORCING_FACTOR * min(gap / value, 1.0)
        limit = min(self._remaining_sweeps, _MAX_SWEEPS)
        while not is_solved and sweep_count < limit:
            raise_if_cancelled()
            stop = int(min(limit + 1, sweep_count + 6 + KERNEL_COST_LIMIT / self._sweep_cost))
            sweep_count, is_solved, _ = row_descent.run_sweeps(
                model, arrays, alpha, value, tol, coef, change, (sweep_count, stop)
            )
        if not is_solved and self._remaining_sweeps < np.inf:
            raise StepTooSlowError
        target = fit.coef.copy()
        target.put(coordinates, coef)
        step = part.multiply_coef(target - fit.coef)
        if objective.fits_intercept:
            shifts = (change - step[0]) @ part.weights
            target[0, :, -1] += shifts
            step += shifts[:, None]
        product = part.loss.multiply_hessian(curvature, step)
        energy = float(np.vdot(step, product))
        if working_set.is_unpenalized.any():
            self._project_step(target, curvature, residual - product, fit.total_curvature.item())
        return target, energy, is_truncated, sweep_count

    def _project_step(
        self, target: FloatArray, curvature: FloatArray, residual: FloatArray, total: float
    ) -> None:
        """Minimize over the unpenalized, interior coordinates of `target`, given its `residual`."""
        working_set, part, free = self._working_set, self._part, self._working_set.free
        if working_set.needs_exact_steps:
            is_free = working_set.is_unpenalized.copy()
            is_free[:, :-1] &= is_interior(target[0, :, :-1], working_set.penalty.bounds)
            free = np.flatnonzero(is_free)
        outputs, columns = np.divmod(free, working_set.shape[1])
        if len(free) == 1 and working_set.objective.fits_intercept:
            target[0, 0, -1] += residual.sum() / total
            return
        hessian = part.loss.compute_gram(curvature, part.block, outputs, columns)
        root = compute_inverse_root(hessian, compute_curvature_floors(working_set, free, total))
        unique_columns, positions = np.unique(columns, return_inverse=True)
        gradient = (residual[0] @ part.block.extract_columns(unique_columns).T)[outputs, positions]
        target[0, outputs, columns] += gradient @ root @ root.T
        working_set.clip_coef(target)
