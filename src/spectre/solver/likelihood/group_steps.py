"""Newton steps under the sparse-group penalty, by the solver that serves the squared loss."""

from typing import Literal

import numpy as np

from spectre.matrix.block import SparseBlock
from spectre.matrix.sparse_products import select_columns, to_csc_array
from spectre.penalties.sparse_group import SparseGroupPenalty
from spectre.runtime.threads import run_parallel
from spectre.runtime.types import EPS, FloatArray, IndexArray
from spectre.solver.groups.convergence import create_progress
from spectre.solver.groups.hessian import ColumnHessian, GramHessian, GroupHessian, OperatorHessian
from spectre.solver.groups.solver import GroupSolver
from spectre.solver.groups.sparse_hessian import SparseHessian
from spectre.solver.iterate import Iterate
from spectre.solver.likelihood.objective import Evaluation, WorkingSet
from spectre.solver.likelihood.row_steps import build_row_model, estimate_sweep_cost
from spectre.solver.likelihood.steps import (
    Elimination,
    ReducedStepSolver,
    Steps,
    compute_reduced_hessian,
    estimate_hessian_cost,
)
from spectre.subproblem.row_shard import RowPart

type HessianForm = Literal["gram", "columns", "sparse", "operator"]

# The sweeps that a step typically takes, and those that cost as much as new columns.
_TYPICAL_SWEEPS, _SETUP_SWEEPS = 10, 100
# The tolerance of a truncated first step, and the least factor by which any other is tightened.
_FIRST_STEP_TOL, _MIN_PENALTY_FRACTION = 2e-3, 1e-3
_NO_EXTRAPOLATION = np.zeros(1)


class GroupStepSolver(ReducedStepSolver):
    """All fits of a block share the Hessian at `reference`. Its coordinates form one output."""

    def __init__(
        self, working_set: WorkingSet, reference: Evaluation, fit_count: int, form: HessianForm
    ) -> None:
        self.reference = reference
        model, constrained = working_set.objective.model, working_set.constrained
        if form == "gram":
            gram, elimination = compute_reduced_hessian(working_set, reference)
            self.setup_cost = model.estimate_gram_cost(len(gram))
            hessian: GroupHessian = GramHessian(gram)
        else:
            rows = _RowHessian(working_set, reference)
            hessian = rows.build_operator() if form == "operator" else rows.build_columns()
            self.setup_cost, elimination = _SETUP_SWEEPS * hessian.product_cost, rows.elimination
        super().__init__(working_set, elimination)
        penalty = working_set.penalty.select_coordinates(
            *np.divmod(constrained, working_set.shape[1])
        )
        assert isinstance(penalty, SparseGroupPenalty)
        self._penalty, self._is_first_step = penalty, form in ("columns", "sparse")
        self._hessian = hessian
        self._solver: GroupSolver | None = None
        self._progress = create_progress().repeat(fit_count)

    def solve_models(
        self,
        fit_indices: IndexArray,
        fits: Evaluation,
        alphas: FloatArray,
        scales: FloatArray,
        tol: float,
    ) -> Steps:
        if self._solver is None:
            self._solver = GroupSolver(self._hessian, self._penalty, self._working_set.arrays, tol)
        # Where a step costs far more than an evaluation, the first is only worth solving in part.
        is_truncated, self._is_first_step = self._is_first_step and tol < _FIRST_STEP_TOL, False
        step_tol = _FIRST_STEP_TOL if is_truncated else tol
        steps = super().solve_models(fit_indices, fits, alphas, scales, step_tol)
        return steps._replace(is_truncated=is_truncated)

    def _solve_reduced(
        self,
        fit_indices: IndexArray,
        coef: FloatArray,
        negative_gradient: FloatArray,
        objectives: FloatArray,
        alphas: FloatArray,
        tol: float,
    ) -> None:
        solver = self._solver
        assert self.reference is not None
        assert solver is not None
        # The norm of the target in the least-squares form of each model.
        target_norms = np.sqrt(2 * objectives * self.reference.total_curvature.item())
        tolerances = np.full(len(alphas), tol)
        if not self._penalty.l2_weights.any():
            # A family's gap multiplies a violation by the objective, and a model's by the penalty.
            with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
                fractions = alphas * self._penalty.compute_value(coef[:, None]) / objectives
            tolerances *= np.fmax(np.fmin(2 * fractions, 1.0), _MIN_PENALTY_FRACTION)

        def solve_fit(index: int) -> None:
            row, progress = slice(index, index + 1), self._progress[fit_indices[index] :]
            start = Iterate(coef[row], negative_gradient[row], objectives[row])
            coefs, negative_gradient[row] = solver.solve_path(
                start,
                start.coef,
                alphas[row],
                _NO_EXTRAPOLATION,
                tolerances[index],
                progress,
                target_norms[index],
            )
            coef[row] = coefs[0]

        cost = _TYPICAL_SWEEPS * len(alphas) * self._hessian.product_cost
        run_parallel(solve_fit, range(len(alphas)), cost * solver.uses_kernel)


class _RowHessian:
    """The reduced Hessian at `reference`, through the rows of a model that is in this process."""

    def __init__(self, working_set: WorkingSet, reference: Evaluation) -> None:
        shard, free = working_set.objective.model.shard, working_set.free
        assert shard is not None
        self._working_set, self._reference = working_set, reference
        self._part: RowPart = shard.get_all_rows(working_set.columns)
        linear_predictor = self._part.compute_linear_predictor(reference.coef)
        self._derivatives = self._part.loss.compute_derivatives(linear_predictor)
        self._curvature = self._derivatives.curvature
        rows = np.array([self._multiply_hessian(index, 1.0) for index in free[:, None]])
        rows, total = rows.reshape(len(free), reference.coef.size), reference.total_curvature.item()
        self.elimination = Elimination.from_rows(
            working_set, rows[:, free], rows[:, working_set.constrained], total
        )

    def _multiply_hessian(self, coordinates: IndexArray, values: FloatArray | float) -> FloatArray:
        part, step = self._part, np.zeros(self._reference.coef.shape)
        step.put(coordinates, values)
        product = part.loss.multiply_hessian(self._curvature, part.multiply_coef(step))
        return part.multiply_transpose(product).ravel()

    def build_operator(self) -> GroupHessian:
        working_set, reference, projections = (
            self._working_set,
            self._reference,
            self.elimination[1],
        )

        def multiply_rows(vectors: FloatArray) -> FloatArray:
            product = self._multiply_hessian(working_set.constrained, vectors)
            return product[working_set.constrained] - vectors @ projections.T @ projections

        matrix, loss = self._part.block.to_sparse_columns(), self._part.loss
        model = build_row_model(
            working_set, matrix, loss, self._derivatives, working_set.constrained
        )
        return OperatorHessian(
            multiply_rows,
            model.curvatures,
            estimate_sweep_cost(working_set),
            lambda: compute_reduced_hessian(working_set, reference)[0],
            estimate_hessian_cost(working_set),
        )

    def _build_sparse_columns(self, block: SparseBlock) -> GroupHessian:
        """Leave the columns uncentered: only a model with an intercept has nonzero means."""
        working_set = self._working_set
        diagonal = self._part.loss.get_row_hessian(self._curvature).diagonal[0]
        entries = select_columns(block.columns, working_set.constrained)
        basis = self.elimination.inverse_root.T @ block.extract_columns(working_set.free)
        projections = (basis * diagonal) @ to_csc_array(entries)
        entries.data[:] *= np.sqrt(diagonal)[entries.indices]
        return SparseHessian(entries, projections.T, estimate_hessian_cost(working_set))

    def build_columns(self) -> GroupHessian:
        """Return the columns of one output, times a square root of the loss's Hessian."""
        working_set, loss, block = self._working_set, self._part.loss, self._part.block
        if isinstance(block, SparseBlock) and not working_set.objective.family.is_survival:
            return self._build_sparse_columns(block)
        columns = block.extract_columns(working_set.constrained)
        inverse_root, projections = self.elimination
        columns -= projections.T @ (inverse_root.T @ block.extract_columns(working_set.free))
        if not working_set.objective.family.is_survival:
            columns *= np.sqrt(loss.get_row_hessian(self._curvature).diagonal)
            return ColumnHessian(columns)
        # Risk sets couple the rows. There are fewer of them than columns, so this is cheap.
        diagonal, row_count = loss.get_row_hessian(self._curvature).diagonal[0], columns.shape[1]
        hessian = loss.multiply_hessian(self._curvature, np.eye(row_count)[:, None])[:, 0]
        hessian.flat[:: row_count + 1] += 16 * row_count * EPS * diagonal.max() + 1e-300
        return ColumnHessian(columns @ np.linalg.cholesky(hessian))
