"""The selection of a step solver for each round, by counted cost."""

from functools import cached_property

import numpy as np

from spectre.runtime.memory import fits_in_memory
from spectre.solver import cost_model
from spectre.solver.dual_terms import ActiveRowGram
from spectre.solver.likelihood.dual_steps import DualStepSolver, estimate_dual_cost
from spectre.solver.likelihood.gram_steps import GramStepSolver
from spectre.solver.likelihood.group_steps import GroupStepSolver, HessianForm
from spectre.solver.likelihood.objective import Evaluation, Objective, WorkingSet
from spectre.solver.likelihood.row_steps import RowStepSolver, estimate_sweep_cost
from spectre.solver.likelihood.steps import StepSolver, estimate_hessian_cost

# The sweeps that one alpha is assumed to take, until some have been counted.
_INITIAL_SWEEPS = 20.0
# A solve at the coarse tolerance takes this fraction of them.
_COARSE_SWEEP_FRACTION = 0.3
# The Python overhead that descent adds to the steps of one fit.
_ROW_OVERHEAD = 2e6
# The fits that share a Hessian on a path, and the steps that each takes with it.
_SHARED_FIT_COUNT, _STEP_COUNT = 6, 3
# Fits that share no Hessian gain from a window only by running in parallel, and by sharing a pass.
_MAX_ROW_LENGTH = 4
# The longest window on a shared Hessian. It is doubled for sizes that Python overhead dominates.
_MAX_LENGTH, _MAX_SMALL_LENGTH, _MAX_SMALL_SIZE = 12, 24, 128
# The memory that the factors of a window may take, in bytes.
_MAX_FACTOR_BYTES = 2**28
# Larger groups of sparse features cost more to decompose for each Hessian than block descent saves.
_MAX_SPARSE_GROUP_SIZE = 32
# Sparse features are so cheap to sweep, and a pass over a stream is so slow, that this many can be
# added to a working set of any size.
_LARGE_GROWTH = 1024


class StepSelector:
    """Chooses an explicit Hessian, the dual, or descent on the rows, whose cost it learns."""

    def __init__(self, objective: Objective) -> None:
        self._model, self._expected_sweeps = objective.model, _INITIAL_SWEEPS
        self._max_sweeps, self._sharing_count, self._sweep_fraction = 0.0, 1, 1.0
        self._objective, self._allows_dual, self._uses_dual = objective, True, False
        self.max_length = 2**31
        """The longest window that suits the last solver."""

    def get_growth_limit(self, size: int) -> int:
        """Return how many coefficients a working set of `size` may gain in one round."""
        model = self._model
        if (
            model.is_out_of_core
            or model.matvec_cost < model.statistics.row_count * model.feature_count
        ):
            return max(size, min(_LARGE_GROWTH, model.statistics.row_count // 2))
        return size

    def create_solver(
        self, working_set: WorkingSet, fits: Evaluation, is_coarse: bool
    ) -> StepSolver:
        model, count, size = self._model, len(fits.objective), len(working_set.coordinates)
        middle = count // 2
        reference = fits.select_fits(np.array([middle]))
        max_length = _MAX_SMALL_LENGTH if size <= _MAX_SMALL_SIZE else _MAX_LENGTH
        has_memory = fits_in_memory((32.0 + 4 * count) * size * size)
        if not working_set.penalty.is_separable and len(working_set.constrained):
            form = self._select_group_form(working_set, has_memory)
            self.max_length = 1 if form in ("sparse", "operator") else max_length
            return GroupStepSolver(working_set, reference, count, form)
        self._uses_dual = False
        if model.shard is not None and len(working_set.constrained):
            self._sharing_count = max(self._sharing_count, _SHARED_FIT_COUNT if count > 1 else 1)
            gram_cost = self._estimate_gram_cost(working_set) if has_memory else np.inf
            dual_cost = self._estimate_dual_cost(working_set)
            direct_cost = min(gram_cost, dual_cost) - _ROW_OVERHEAD
            self._max_sweeps = direct_cost / estimate_sweep_cost(working_set)
            self._sweep_fraction = _COARSE_SWEEP_FRACTION if is_coarse else 1.0
            if self._sweep_fraction * self._expected_sweeps < self._max_sweeps:
                self.max_length = _MAX_ROW_LENGTH
                return RowStepSolver(
                    working_set, (4 if self._sharing_count > 1 else 1) * self._max_sweeps
                )
            if dual_cost < gram_cost:
                self._uses_dual, self.max_length = True, _MAX_ROW_LENGTH
                return DualStepSolver(working_set, self._row_grams)
        self.max_length = min(max_length, max(2, _MAX_FACTOR_BYTES // (4 * size * size + 1)))
        return GramStepSolver(working_set, reference, count)

    def _estimate_gram_cost(self, working_set: WorkingSet) -> float:
        size = len(working_set.coordinates)
        cost = estimate_hessian_cost(working_set) + cost_model.estimate_cholesky_cost(0, size)
        cost *= 1 / self._sharing_count if self._sharing_count > 1 else 2
        return cost + _STEP_COUNT * cost_model.estimate_gram_reuse_cost(size)

    def _estimate_dual_cost(self, working_set: WorkingSet) -> float:
        size = working_set.shape[0] * self._model.statistics.row_count
        is_wide = size < len(working_set.constrained)
        if is_wide and self._allows_dual and fits_in_memory(48.0 * size * size):
            return estimate_dual_cost(working_set, self._sharing_count > 1)
        return np.inf

    @cached_property
    def _row_grams(self) -> list[ActiveRowGram]:
        objective, matrix = self._objective, self._model.matrix
        assert matrix is not None
        return [ActiveRowGram(matrix, objective.penalty.l2_weights) for _ in objective.is_allowed]

    def _select_group_form(self, working_set: WorkingSet, has_memory: bool) -> HessianForm:
        model, size = self._model, len(working_set.constrained)
        if model.shard is None or (has_memory and working_set.damping):
            return "gram"
        column_cost = working_set.entry_cost
        if working_set.shape[0] == 1 and column_cost >= model.statistics.row_count * size:
            is_gram_cheaper = cost_model.should_use_group_gram(size, column_cost, 1)
            return "gram" if is_gram_cheaper else "columns"
        is_gram_cheaper = cost_model.should_use_group_gram(
            size, estimate_sweep_cost(working_set), 1
        )
        if has_memory and is_gram_cheaper:
            return "gram"
        has_columns = working_set.shape[0] == 1 and not working_set.objective.family.is_survival
        has_columns &= working_set.penalty.get_mean_group_size(1) <= _MAX_SPARSE_GROUP_SIZE
        return "sparse" if has_columns else "operator"

    def record_solver(self, solver: StepSolver, fit_count: int) -> None:
        if isinstance(solver, RowStepSolver):
            sweep_count = solver.sweep_count / (fit_count * self._sweep_fraction)
            self._expected_sweeps = (self._expected_sweeps + sweep_count) / 2

    def record_slow_solver(self) -> None:
        if self._uses_dual:
            self._allows_dual = False
        elif self._max_sweeps < np.inf:
            self._expected_sweeps = max(
                self._expected_sweeps, 6 * self._max_sweeps / self._sweep_fraction
            )
