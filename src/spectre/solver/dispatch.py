"""The selection of solvers. No other module tests the type of a model or a matrix."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from spectre.linalg.gram import check_gram_memory
from spectre.matrix.sparse import SparseMatrix
from spectre.penalties.base import Penalty
from spectre.penalties.sparse_group import SparseGroupPenalty
from spectre.runtime.memory import fits_in_memory
from spectre.runtime.threads import get_thread_count, split_range
from spectre.runtime.types import FloatArray
from spectre.solver import cost_model
from spectre.solver.quadratic import multi_output_descent, ridge
from spectre.solver.quadratic.dual_newton import DualNewtonSolver
from spectre.solver.quadratic.gram_set import GramSet, WorkingSet
from spectre.solver.quadratic.group_set import GroupSet
from spectre.solver.quadratic.sparse_set import SparseSet
from spectre.solver.quadratic.working_set import WorkingSetSolver
from spectre.solver.solution import PathProblem, SolutionBlock
from spectre.subproblem.base import QuadraticModel
from spectre.subproblem.gram_model import GramModel
from spectre.subproblem.row_model import RowModel

# Beyond this many selected features per row, and this many in all, the n × n dual is cheaper.
_MIN_DUAL_RATIO, _MIN_DUAL_SUPPORT = 2, 128
# The largest support whose Gram block (2 GB) is built if the dual solver fails to certify it.
_MAX_FALLBACK_SUPPORT = 16_000
# Up to this many features, the full Gram matrix may be larger than the data.
_SMALL_FEATURE_COUNT = 256
# A path of more alphas than this tends to end with most features of tall data in its working set,
# unless `max_features` ends it below this fraction of them.
_LONG_PATH_LENGTH, _MIN_FEATURE_FRACTION = 5, 0.25
# The outputs in one batch. More use BLAS better, but all their fits are dense at the same time.
_MIN_BATCH_SIZE, _MAX_BATCH_SIZE, _MAX_BATCH_ELEMENTS = 4, 512, 2**23
# Conjugate gradients are tried if a direct solve costs at least this many of their steps.
_MIN_CG_STEPS = 40
# Up to this cost of a sweep on the Gram matrix, the host solves faster than a device launches.
_MAX_HOST_COST = 2**19

type BatchSolver = Callable[[slice], Iterator[tuple[int, FloatArray]]]
"""Yields a first alpha index and uncertified coefficients (m, k, p) for a slice of outputs."""
type PathSolver = Callable[[slice, int], Iterator[SolutionBlock]]
"""Yields the fits of one output, or of coupled outputs, from an alpha index on."""


class SolverPlan(NamedTuple):
    output_batches: list[slice]
    """The outputs of each parallel task."""
    batch_solver: BatchSolver | None
    """A fast method that is tried first."""
    path_solver: PathSolver
    """The general method, for whatever remains uncertified."""
    coupled_count: int
    """The outputs in one call of `path_solver`."""


def select_solvers(problem: PathProblem, gram_model: GramModel | None) -> SolverPlan:
    model, penalty = problem.model, problem.penalty
    alpha_count, output_count = len(problem.alphas), model.output_count
    if isinstance(penalty, SparseGroupPenalty):
        solve_groups = partial(_solve_groups, problem, penalty, gram_model)
        count = output_count if penalty.couples_outputs else 1
        return SolverPlan(
            split_range(output_count, output_count // count), None, solve_groups, count
        )

    fit_count, batch_count = alpha_count * output_count, output_count
    batch_solver: BatchSolver | None = None
    if should_use_eigendecomposition(model, penalty, fit_count):
        batch_solver = ridge.SpectralSolver(problem, gram_model).solve_outputs
    elif gram_model and output_count >= _MIN_BATCH_SIZE:
        gram = gram_model.gram_matrix
        batch_solver = partial(multi_output_descent.solve_outputs, problem, gram)
    if batch_solver:
        size = _MAX_BATCH_ELEMENTS // (alpha_count * model.feature_count)
        size = min(_MAX_BATCH_SIZE, max(4 * _MIN_BATCH_SIZE, size))
        thread_count = get_thread_count(fit_count * (gram_model or model).matvec_cost)
        batch_count = max(
            -(-output_count // size), min(thread_count, output_count // _MIN_BATCH_SIZE)
        )
    elif fit_count == 1 and not gram_model and _should_use_conjugate_gradients(model, penalty):
        batch_solver = partial(ridge.solve_conjugate_gradients, problem)
    path_solver = partial(_solve_single_output, problem, gram_model)
    return SolverPlan(split_range(output_count, batch_count), batch_solver, path_solver, 1)


def should_solve_on_device(model: QuadraticModel, is_quadratic: bool) -> bool:
    """Return whether the accelerator of `model`, if it has one, should run the whole solve."""
    if not is_quadratic:
        return model.device_rows is not None
    return model.device is not None and model.feature_count**2 * model.output_count > _MAX_HOST_COST


def select_gram_model(
    model: QuadraticModel, penalty: Penalty, alpha_count: int, max_features: float = np.inf
) -> GramModel | None:
    """Return the Gram model of all features if it makes a path of `alpha_count` cheaper."""
    if should_use_eigendecomposition(model, penalty, alpha_count * model.output_count):
        should_precompute = model.statistics.row_count >= model.feature_count
    else:
        if max_features < _MIN_FEATURE_FRACTION * model.feature_count:
            alpha_count = 1
        if not penalty.l1_weights.any() and not isinstance(model.matrix, SparseMatrix):
            alpha_count += _LONG_PATH_LENGTH  # Ridge selects every feature.
        should_precompute = should_precompute_gram(model, alpha_count)
    return GramModel.from_model(model) if should_precompute else None


def share_row_gram(model: QuadraticModel, penalty: Penalty, alpha_count: int) -> None:
    """Compute the n × n Gram matrix of `model` for all folds, if a ridge path will decompose it."""
    if (
        isinstance(model, RowModel)
        and model.statistics.row_count < model.feature_count
        and should_use_eigendecomposition(model, penalty, alpha_count * model.output_count)
    ):
        model.share_row_gram(ridge.compute_feature_scales(penalty))


def should_precompute_gram(model: QuadraticModel, alpha_count: int) -> bool:
    """Return whether the Gram matrix of all features costs less than working sets would."""
    if isinstance(model, GramModel):
        return True
    element_count = model.feature_count**2
    is_too_large = element_count > max(model.matvec_cost, _SMALL_FEATURE_COUNT**2)
    if is_too_large or model.is_out_of_core or not fits_in_memory(24 * element_count):
        return False
    if alpha_count > _LONG_PATH_LENGTH:
        return True
    gram_cost = model.estimate_gram_cost(model.feature_count)
    return gram_cost <= cost_model.estimate_working_set_cost(model, alpha_count)


def should_use_eigendecomposition(model: QuadraticModel, penalty: Penalty, fit_count: int) -> bool:
    if fit_count < 2 or not penalty.is_ridge:
        return False
    size = min(model.statistics.row_count, model.feature_count)
    if model.matrix is None and (model.is_out_of_core or size < model.feature_count):
        return False
    iterative_cost = fit_count * cost_model.estimate_iterative_ridge_cost(model)
    return cost_model.estimate_eigendecomposition_cost(size) < iterative_cost


def _should_use_conjugate_gradients(model: QuadraticModel, penalty: Penalty) -> bool:
    if not isinstance(model.matrix, SparseMatrix) or not penalty.is_ridge:
        return False
    return cost_model.estimate_break_even_cg_steps(model) >= _MIN_CG_STEPS


def _solve_groups(
    problem: PathProblem,
    penalty: SparseGroupPenalty,
    gram_model: GramModel | None,
    outputs: slice,
    alpha_index: int,
) -> Iterator[SolutionBlock]:
    working_set = GroupSet(problem, penalty, gram_model, outputs)
    return WorkingSetSolver(problem, gram_model, outputs, working_set).solve_path(alpha_index)


def _solve_single_output(
    problem: PathProblem, gram_model: GramModel | None, outputs: slice, alpha_index: int
) -> Iterator[SolutionBlock]:
    """Solve on a working set, and switch to the dual once the support far exceeds the rows."""
    model, penalty, row_count = problem.model, problem.penalty, problem.model.statistics.row_count
    working_set: WorkingSet = GramSet(problem, gram_model, outputs)
    prefers_sweeps = False
    if gram_model is None and isinstance(model.matrix, SparseMatrix):
        working_set = SparseSet(problem, model.matrix, outputs)
        prefers_sweeps = row_count**2 > model.matvec_cost  # They cost less than an n × n system.
    solver = WorkingSetSolver(problem, gram_model, outputs, working_set)

    if gram_model or prefers_sweeps or model.matrix is None or not _has_smooth_dual(penalty):
        selects_all = not (penalty.l1_weights.any() or penalty.is_bounded.any())
        if selects_all and not (gram_model or prefers_sweeps):
            check_gram_memory(int(penalty.is_allowed.sum()))  # Fail before the first pass.
        yield from solver.solve_path(alpha_index)
        return
    max_support = max(_MIN_DUAL_RATIO * row_count, _MIN_DUAL_SUPPORT)
    min_support = np.count_nonzero((penalty.l1_weights == 0.0) & penalty.is_allowed)
    if min_support <= (max(row_count, _MIN_DUAL_SUPPORT) if penalty.is_ridge else max_support):
        for block in solver.solve_path(alpha_index, max_support):
            alpha_index += len(block.coef)
            yield block
    if alpha_index == len(problem.alphas):
        return
    dual_solver = DualNewtonSolver(problem, model.matrix, outputs, solver.current_fit)
    for block in dual_solver.solve_path(alpha_index):
        # The dual is sensitive to features of very unequal scale, and the working set is not.
        if not block.certified.all() and len(block.feature_indices) <= _MAX_FALLBACK_SUPPORT:
            yield from solver.solve_path(block.first_alpha_index)
            return
        yield block


def _has_smooth_dual(penalty: Penalty) -> bool:
    is_constrained = penalty.is_bounded[penalty.unpenalized_indices].any()
    return bool(penalty.l2_weights.any()) and not is_constrained
