"""A working set of whole groups, which `GroupSolver` solves."""

import numpy as np

from spectre.linalg.gram import allocate_gram
from spectre.matrix.base import DesignMatrix
from spectre.matrix.sparse import SparseMatrix
from spectre.penalties.sparse_group import SparseGroupPenalty
from spectre.runtime.memory import check_memory, retain_freed_memory
from spectre.runtime.types import BoolArray, FloatArray, IndexArray
from spectre.solver import acceleration, cost_model
from spectre.solver.groups.convergence import create_progress
from spectre.solver.groups.hessian import ColumnHessian, GramHessian, GroupHessian
from spectre.solver.groups.solver import GroupSolver
from spectre.solver.groups.sparse_hessian import SparseHessian
from spectre.solver.iterate import Iterate
from spectre.solver.quadratic.gram_set import WorkingSet, compute_growth_limit
from spectre.solver.screening import GROUP_GROWTH_FACTOR, compute_screening_margin
from spectre.solver.solution import PathProblem, WarmStart
from spectre.subproblem.base import QuadraticModel


class GroupSet(WorkingSet):
    """With `gram_model`, it has all features from the start.

    It keeps the Gram block and the dense columns of a prefix of its features, and extends
    whichever the solver needs.
    """

    def __init__(
        self,
        problem: PathProblem,
        penalty: SparseGroupPenalty,
        gram_model: QuadraticModel | None,
        outputs: slice,
    ) -> None:
        self._model, self._penalty = gram_model or problem.model, penalty
        self.arrays, self._output_count = (
            problem.get_kernel_arrays(outputs),
            outputs.stop - outputs.start,
        )
        self.feature_indices = np.arange(gram_model.feature_count if gram_model else 0)
        self._gram = gram_model.compute_gram() if gram_model else np.empty((0, 0))
        self._columns = np.empty((0, self._model.statistics.row_count if self._model.matrix else 0))
        self.screening_margin = compute_screening_margin(penalty, self._output_count)
        retain_freed_memory()
        self._max_tol = 0.0 if problem.refine_to_roundoff else problem.tol
        self._progress = create_progress()
        self._solver: tuple[GroupSolver, IndexArray] | None = None

    @property
    def has_cheap_gram(self) -> bool:
        model = self._model
        size = len(self.feature_indices)
        return model.estimate_gram_cost(size) < cost_model.estimate_round_cost(model)

    def get_growth_limit(self) -> int:
        return GROUP_GROWTH_FACTOR * compute_growth_limit(self._model, len(self.feature_indices))

    def _expand_to_groups(self, feature_indices: IndexArray) -> BoolArray:
        mask = np.zeros((1, self._model.feature_count), bool)
        mask[0, feature_indices] = True
        return np.asarray(self._penalty.expand_to_groups(mask)[0])

    def add_features(self, feature_indices: IndexArray) -> None:
        is_added = self._expand_to_groups(feature_indices)
        is_added[self.feature_indices] = False
        self.feature_indices = np.concatenate([self.feature_indices, is_added.nonzero()[0]])
        self._solver = None

    def retain_features(self, is_retained: BoolArray) -> None:
        indices = self.feature_indices
        is_retained = self._expand_to_groups(indices[is_retained])[indices]
        self.feature_indices, self._solver = indices[is_retained], None
        positions = is_retained[: len(self._gram)].nonzero()[0]
        self._gram = self._gram.take(positions, 0).take(positions, 1)
        self._columns = self._columns[is_retained[: len(self._columns)]]

    def solve_alphas(
        self, alphas: FloatArray, tol: float, current: WarmStart, previous: WarmStart
    ) -> FloatArray:
        if self._solver is None or tol < self._solver[0].min_tol:
            self._solver = self._create_solver(min(tol, self._max_tol))
        solver, positions = self._solver
        indices = self.feature_indices[positions]
        gradient = current.negative_gradient.take(indices, axis=1)
        start = Iterate(current.select_coef(indices), gradient, current.rss.sum(keepdims=True))
        factors = acceleration.compute_path_factors(previous.alpha, current.alpha, alphas)
        coef = np.zeros((len(alphas), self._output_count, len(self.feature_indices)))
        coef[..., positions] = solver.solve_path(
            start, previous.select_coef(indices), alphas, factors, tol, self._progress
        )[0]
        return coef

    def _create_solver(self, tol: float) -> tuple[GroupSolver, IndexArray]:
        """Return a solver for the features that can be nonzero, and their positions in the set."""
        indices = self.feature_indices
        is_usable = self._penalty.is_allowed[indices] & (self.arrays.column_norms[indices] > 0)
        hessian, positions = self._select_hessian(), is_usable.nonzero()[0]
        if len(positions) < len(indices):
            hessian, indices = (
                hessian.select_scaled(positions, np.ones(len(positions))),
                indices[positions],
            )
        penalty, arrays = (
            self._penalty.select_features(indices),
            self.arrays.select_features(indices),
        )
        return GroupSolver(hessian, penalty, arrays, tol), positions

    def _select_hessian(self) -> GroupHessian:
        model, matrix, indices = self._model, self._model.matrix, self.feature_indices
        column_cost = matrix.estimate_column_cost(indices) if matrix else 0.0
        if matrix is None or cost_model.should_use_group_gram(
            len(indices), column_cost, self._output_count
        ):
            return GramHessian(self._extend_gram())
        if column_cost >= matrix.shape[0] * len(indices):
            return ColumnHessian(self._extend_columns(matrix))
        assert isinstance(matrix, SparseMatrix)
        columns = matrix.copy_columns(indices)
        return SparseHessian(columns, columns.mean[:, None], model.estimate_gram_cost(len(indices)))

    def _extend_gram(self) -> FloatArray:
        if (old_size := len(self._gram)) < len(self.feature_indices):
            gram = allocate_gram(len(self.feature_indices))
            gram[:old_size, :old_size] = self._gram
            self._model.extend_gram(gram, self.feature_indices, old_size, np.float64)
            self._gram = gram
        return self._gram

    def _extend_columns(self, matrix: DesignMatrix) -> FloatArray:
        indices, row_count = self.feature_indices, matrix.shape[0]
        check_memory(
            24.0 * row_count * len(indices),
            f"A working set of {len(indices):,} features",
            "A larger alpha or l1_ratio selects fewer features; or set max_features.",
        )
        columns = np.empty((len(indices), row_count))
        columns[: len(self._columns)] = self._columns
        new_indices = indices[len(self._columns) :]
        columns[len(self._columns) :] = matrix.extract_block(slice(0, row_count), new_indices).T
        self._columns = columns
        return columns
