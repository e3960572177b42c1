"""Newton steps by Newton's method on their dual, for far more coefficients than rows.

Each constrained coordinate needs a ridge weight. A model with the residual `r` and the Hessian `H`
over the rows has the dual points `θ = r − H δ`, where `δ` (k, n) is optimal if it equals the change
that the coefficients of `θ` cause in the linear predictor. A step towards that solves a system in
`I + K H`, of size k n. `K` is the `ActiveRowGram`, which all steps of a path share.
"""

import numpy as np

from spectre.linalg.gram import BLAS_SPEED, estimate_dense_gram_cost
from spectre.penalties.bounds import is_interior
from spectre.runtime.threads import raise_if_cancelled
from spectre.runtime.types import BoolArray, FloatArray, IndexArray
from spectre.solver.dual_terms import (
    MAX_TRACE_RATIO,
    ActiveRowGram,
    create_primal_map,
    search_dual_line,
)
from spectre.solver.likelihood.objective import Evaluation, WorkingSet
from spectre.solver.likelihood.steps import Elimination, Steps, StepSolver, StepTooSlowError
from spectre.subproblem.row_shard import RowPart

_MAX_ITERATIONS = 100
# A model whose iterations stall above this relative gap is left to another solver.
_MAX_STALLED_GAP = 1e-14
# The systems that one alpha typically takes, without and with changes of the active set.
_SMOOTH_SYSTEM_COUNT, _SYSTEM_COUNT = 3, 6
# The fraction of the row Gram matrix's cost that its update takes at each alpha of a path.
_GRAM_UPDATE_FRACTION = 0.05
# The Python overhead of a system, and its cost for each coordinate and each of its own entries.
_SYSTEM_OVERHEAD, _COORDINATE_COST, _ENTRY_COST = 1e6, 40.0, 20.0


def estimate_dual_cost(working_set: WorkingSet, is_on_path: bool) -> float:
    """Return the cost of one alpha, which is infinite without ridge weights."""
    arrays, (output_count, width) = working_set.arrays, working_set.shape
    if not arrays.l2_weights.all():
        return np.inf
    row_count = working_set.objective.model.statistics.row_count
    size, is_smooth = output_count * row_count, not arrays.l1_weights.any()
    cost = _SYSTEM_OVERHEAD + size * size * (_ENTRY_COST + size / (2 * BLAS_SPEED))
    cost += 3 * working_set.entry_cost / output_count + _COORDINATE_COST * output_count * width
    cost *= _SMOOTH_SYSTEM_COUNT if is_smooth else _SYSTEM_COUNT
    gram_cost = estimate_dense_gram_cost(len(arrays.l2_weights), row_count)
    return cost + gram_cost * (_GRAM_UPDATE_FRACTION if is_on_path else 1.0)


class _RowModel:
    """A quadratic model over the rows, minimized over the free coordinates. Vectors are (k n,)."""

    def __init__(self, working_set: WorkingSet, part: RowPart, fit: Evaluation) -> None:
        derivatives = part.loss.compute_derivatives(part.compute_linear_predictor(fit.coef))
        self._loss, self._curvature = part.loss, derivatives.curvature
        self._shape, residual = derivatives.residual.shape[1:], derivatives.residual.ravel()
        outputs, columns = np.divmod(working_set.free, working_set.shape[1])
        free_columns = np.zeros((len(columns), *self._shape))
        free_columns[np.arange(len(columns)), outputs] = part.block.extract_columns(columns)
        free_columns = free_columns.reshape(len(columns), len(residual))
        products = self._multiply_full_hessian(free_columns)
        # The rows take the role of the constrained coordinates.
        self.inverse_root, self.projections = Elimination.from_rows(
            working_set, products @ free_columns.T, products, fit.total_curvature.item()
        )
        self.free_gradient = free_columns @ residual @ self.inverse_root
        self.residual = residual - self.free_gradient @ self.projections

    def _multiply_full_hessian(self, vectors: FloatArray) -> FloatArray:
        if not vectors.size:
            return vectors
        products = self._loss.multiply_hessian(self._curvature, vectors.reshape(-1, *self._shape))
        return products.reshape(vectors.shape)

    def multiply_hessian(self, vectors: FloatArray) -> FloatArray:
        explained = vectors @ self.projections.T @ self.projections
        return np.subtract(self._multiply_full_hessian(vectors), explained, out=explained)


class DualStepSolver(StepSolver):
    """`grams` has one entry for each output. Raises `StepTooSlowError` if round-off stalls it."""

    def __init__(self, working_set: WorkingSet, grams: list[ActiveRowGram]) -> None:
        shard = working_set.objective.model.shard
        assert shard is not None
        self._working_set, self._grams = working_set, grams
        self._part = shard.get_all_rows(working_set.columns)
        self._row_scales = 1 / shard.row_weights.sqrt_weights[self._part.row_indices]
        is_constrained = np.zeros(working_set.shape, bool)
        is_constrained.put(working_set.constrained, True)
        self._l2_weights = np.where(is_constrained[:, :-1], working_set.penalty.l2_weights, np.inf)
        self._is_constrained = is_constrained[:, :-1]

    def solve_models(
        self,
        fit_indices: IndexArray,
        fits: Evaluation,
        alphas: FloatArray,
        scales: FloatArray,
        tol: float,
    ) -> Steps:
        target, energy = fits.coef.copy(), np.empty(len(alphas))
        for i, alpha in enumerate(alphas):
            energy[i] = self._solve_model(fits.select_fits(slice(i, i + 1)), alpha, tol, target[i])
        return Steps(target, energy)

    def _multiply_step(self, step: FloatArray) -> FloatArray:
        """Return the change (k n,) that the coefficients `step` (k, s) cause."""
        padded = np.zeros(self._working_set.shape)
        padded[:, :-1] = step
        return self._part.block.multiply_coef(padded).ravel()

    def _multiply_transpose(self, vector: FloatArray) -> FloatArray:
        return self._part.block.multiply_transpose(vector.reshape(len(self._grams), -1))[:, :-1]

    def _build_kernel(self, is_active: BoolArray, alpha: float) -> FloatArray:
        """Return `K` (k n, k n), which has a diagonal block for each output."""
        rows, scales, size = self._part.row_indices, self._row_scales, len(self._row_scales)
        kernel = np.zeros((len(self._grams), size, len(self._grams), size))
        for output, gram in enumerate(self._grams):
            values = gram.update_features(self._working_set.feature_indices[is_active[output]])
            if size < len(values):
                values = values.take(rows, axis=0).take(rows, axis=1)
            np.multiply(values, np.outer(scales, scales / alpha), out=kernel[output, :, output])
        return kernel.reshape(-1, len(self._grams) * size)

    def _solve_model(self, fit: Evaluation, alpha: float, tol: float, target: FloatArray) -> float:
        """Move `target` (k, s + 1) from `fit` to the model's minimum, and return the energy."""
        working_set, penalty = self._working_set, self._working_set.penalty
        model, value = _RowModel(working_set, self._part, fit), fit.objective.item()
        l1, l2 = alpha * penalty.l1_weights, alpha * self._l2_weights
        compute_coef = create_primal_map(l1, l2, penalty.bounds)
        start, is_smooth = target[:, :-1] * self._is_constrained, self._is_constrained & (l1 == 0)

        def find_active(coef: FloatArray) -> BoolArray:
            return np.asarray(((coef != 0) | is_smooth) & is_interior(coef, penalty.bounds))

        gradient, change = self._multiply_transpose(model.residual), np.zeros(len(model.residual))
        # The residual is a poor dual point, so the first step keeps the signs of `start`.
        is_active = find_active(start)
        coef = np.where(is_active, (gradient - np.sign(start) * l1) / l2, start)
        error, last_gap = self._multiply_step(coef - start), np.inf
        for iteration in range(_MAX_ITERATIONS):
            raise_if_cancelled()
            kernel = self._build_kernel(is_active, alpha)
            system = model.multiply_hessian(kernel)
            if not system.trace() < MAX_TRACE_RATIO:
                break
            system.flat[:: len(system) + 1] += 1.0
            direction = np.linalg.solve(system, error)
            product = model.multiply_hessian(direction)
            gradient_change, length = self._multiply_transpose(-product), 1.0
            last_coef, coef = coef if iteration else start, compute_coef(gradient + gradient_change)
            is_unchanged = np.array_equal(find_active(coef), is_active)
            is_unchanged &= not (l1.any() and (l1 * coef * last_coef < 0).any())
            if iteration and not is_unchanged:
                slopes = float(product @ direction), float(product @ error)
                length = search_dual_line(gradient, gradient_change, compute_coef, *slopes)
            gradient += length * gradient_change
            change += length * direction
            coef = coef if length == 1.0 else compute_coef(gradient)
            is_active, error = find_active(coef), self._multiply_step(coef - start) - change
            # The gap of `coef` at its own residual, which is the certificate's dual point.
            product = model.multiply_hessian(error)
            gap = 0.5 * float(product @ (error + kernel @ product)) / value
            has_stalled = is_unchanged and not gap < 0.5 * last_gap
            if gap <= (max(tol, _MAX_STALLED_GAP) if has_stalled else tol):
                change += error
                free_step = model.free_gradient - model.projections @ change
                np.copyto(target[:, :-1], coef, where=self._is_constrained)
                target.flat[working_set.free] += model.inverse_root @ free_step
                energy = model.free_gradient @ model.free_gradient
                return float(energy + abs(change @ model.multiply_hessian(change)))
            if has_stalled and last_gap < np.inf:
                break
            last_gap = gap if is_unchanged else np.inf
        raise StepTooSlowError
