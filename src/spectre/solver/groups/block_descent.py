"""Block coordinate descent with Anderson acceleration, on a Gram matrix or on columns.

`matrix` is the Hessian `H` (s, s), or `A` (s, n) with `H = A Aᵀ`. A step subtracts `step @ matrix`
from a state: the negative gradient, or else the change of the residuals since the start.
With `entries`, the arrays are those of a `SparseHessian`.
"""

from typing import Any, NamedTuple

import numpy as np

from spectre.linalg.vector_kernels import add_scaled, copy_vector, dot
from spectre.matrix.sparse_kernels import SparseColumns
from spectre.penalties.group_kernels import (
    GroupArrays,
    can_leave_zero,
    compute_penalty_change,
    compute_squared_norm,
)
from spectre.runtime.jit import ZERO, allocating_kernel, inner_kernel, kernel
from spectre.runtime.types import FloatArray, IndexArray
from spectre.solver import acceleration
from spectre.solver.cost_model import KERNEL_COST_LIMIT
from spectre.solver.groups import convergence
from spectre.solver.groups.block_products import multiply_rows, subtract_rows
from spectre.solver.groups.block_update import DiagonalBlocks, Workspace, solve_group
from spectre.solver.groups.convergence import PathRequest
from spectre.solver.groups.sparse_hessian import multiply_columns, subtract_columns
from spectre.solver.iterate import Iterate

# A sweep on columns skips a zero group whose last gradient is below this fraction of its threshold.
_VISIT_FRACTION = 0.97


class BlockMatrix(NamedTuple):
    matrix: FloatArray
    is_gram: bool
    blocks: DiagonalBlocks
    entries: SparseColumns | None
    product_cost: float


@kernel
def solve_alphas(
    iterate: Iterate,
    request: PathRequest,
    index: int,
    progress_records: Any,
    max_sweeps: float,
    hessian: BlockMatrix,
    arrays: GroupArrays,
    workspace: Workspace,
    state: FloatArray,
) -> int:
    """Advance `iterate` through the alphas from `index` on, and return the first unsolved one.

    Returns early if descent `is_too_slow`, or at the cost limit of a kernel. `state` is the
    gradient of `iterate`, or else an array (k, n) of the dtype of the columns.
    """
    (coef, gradient, rss), progress, matrix = iterate, progress_records[0], hessian.matrix
    start = Iterate(np.empty(coef.shape), np.empty(coef.shape), np.empty(1))
    flat_coef, flat_state = coef.reshape(coef.size), state.reshape(state.size)
    history = acceleration.create_history(coef.size, state.size, len(arrays.norm_weights))
    sweep_limit, depth, is_new = (
        KERNEL_COST_LIMIT / (len(coef) * hessian.product_cost + 100.0),
        ZERO,
        True,
    )
    interval = 1.0
    while index < len(request.alphas) and sweep_limit > 0.0:
        alpha, solution = request.alphas[index], request.coefs[index + 2]
        if is_new:
            copy_vector(start.coef.reshape(coef.size), flat_coef)
            copy_vector(start.negative_gradient.reshape(coef.size), gradient.reshape(coef.size))
            start.rss[0], depth, interval = rss[0], ZERO, progress["first_interval"]
            for j in range(0 if hessian.is_gram else len(flat_state)):
                flat_state[j] = 0.0
        if progress["step_count"] == 0.0 and request.factors[index] > 0.0:
            convergence.extrapolate_groups(request, index, arrays)
            for group in range(len(arrays.norm_weights)):
                first, size = arrays.starts[group], arrays.starts[group + 1] - arrays.starts[group]
                for i in range(len(coef)):
                    for j in range(size):
                        workspace.target[i, j] = solution[i, first + j]
                _move_group(coef, state, matrix, hessian.entries, first, size, workspace)
        for _ in range(int(min(interval, max(sweep_limit, 1.0)) + 0.5)):
            if depth == acceleration.ANDERSON_DEPTH:
                _take_anderson_step(coef, state, hessian, start, history, alpha, arrays)
                depth = ZERO
            if depth == 0:
                acceleration.shuffle_order(history.order, int(progress["step_count"]))
                copy_vector(history.coefs[0], flat_coef)
            sweep = history.order, start.negative_gradient
            _run_sweep(iterate, state, *sweep, hessian, alpha, arrays, workspace)
            depth = acceleration.record_sweep(history, depth, flat_coef, flat_state)
            progress["step_count"] += 1.0
            sweep_limit -= 1.0
        if not hessian.is_gram:
            arguments = state, start.negative_gradient, gradient
            _compute_gradient(matrix, hessian.entries, ZERO, len(matrix), *arguments)
        rss[0] = start.rss[0]
        for i in range(len(coef)):
            for j in range(len(matrix)):
                step = coef[i, j] - start.coef[i, j]
                rss[0] -= step * (start.negative_gradient[i, j] + gradient[i, j])
        error = convergence.measure_error(iterate, alpha, request.tol, arrays)[0]
        is_new = error <= 1.0
        interval = convergence.record_error(progress, error)
        if is_new:
            copy_vector(solution.reshape(coef.size), flat_coef)
            # `remaining_steps` is negative here: the sweeps that were not needed.
            needed = progress["step_count"] + progress["remaining_steps"]
            convergence.reset_progress(progress)
            progress["first_interval"], index = max(1.0, min(needed + 0.5, max_sweeps)), index + 1
        elif convergence.is_too_slow(progress, max_sweeps):
            break
    return index


@allocating_kernel
def _take_anderson_step(
    coef: FloatArray,
    state: FloatArray,
    hessian: BlockMatrix,
    start: Iterate,
    history: acceleration.AndersonHistory,
    alpha: float,
    arrays: GroupArrays,
) -> None:
    """Take the step if it lowers the objective. A sweep must follow, to give exact zeros."""
    step, change = acceleration.compute_anderson_step(history)
    flat_state = state.reshape(state.size)
    if not hessian.is_gram:
        decrease = dot(step, start.negative_gradient.reshape(coef.size))
        decrease -= dot(change, flat_state) + 0.5 * dot(change, change)
        for i in range(len(state)):  # The projections of a `SparseHessian` have a negative sign.
            for j in range(_count_rows(hessian.entries, state), state.shape[1]):
                value = change[i * state.shape[1] + j]
                decrease += value * (2.0 * state[i, j] + value)
    else:
        decrease = dot(step, flat_state) + 0.5 * dot(step, change)
    if compute_penalty_change(coef, step.reshape(coef.shape), alpha, arrays) < decrease:
        add_scaled(coef.reshape(coef.size), 1.0, step)
        add_scaled(flat_state, 1.0, change)


@inner_kernel
def _run_sweep(
    iterate: Iterate,
    state: FloatArray,
    order: IndexArray,
    start_gradient: FloatArray,
    hessian: BlockMatrix,
    alpha: float,
    arrays: GroupArrays,
    workspace: Workspace,
) -> None:
    (coef, gradient, _), (matrix, is_gram, blocks, entries, _) = iterate, hessian
    for group in order:
        start, stop = arrays.starts[group], arrays.starts[group + 1]
        is_zero = compute_squared_norm(coef, start, stop) == 0.0
        if not is_gram:
            if is_zero and not can_leave_zero(gradient, group, _VISIT_FRACTION * alpha, arrays):
                continue
            _compute_gradient(matrix, entries, start, stop, state, start_gradient, gradient)
        if not is_zero or can_leave_zero(gradient, group, alpha, arrays):
            solve_group(coef, gradient, group, blocks, alpha, arrays, workspace)
            _move_group(coef, state, matrix, entries, start, stop - start, workspace)


@inner_kernel
def _move_group(
    coef: FloatArray,
    state: FloatArray,
    matrix: FloatArray,
    entries: SparseColumns | None,
    start: int,
    size: int,
    workspace: Workspace,
) -> None:
    """Set the columns of `coef` from `start` on to `workspace.target`, and update `state`."""
    steps, has_changed = workspace.target, False
    for i in range(len(coef)):
        for j in range(size):
            coef[i, start + j], steps[i, j] = steps[i, j], steps[i, j] - coef[i, start + j]
            has_changed |= steps[i, j] != 0.0
    if not has_changed:
        return
    if entries is None:  # numba compiles only the branch for the type of `entries`.
        subtract_rows(matrix, start, size, steps, state)
    else:
        subtract_columns(entries, matrix, start, size, steps, state)


@inner_kernel
def _compute_gradient(
    matrix: FloatArray,
    entries: SparseColumns | None,
    start: int,
    stop: int,
    state: FloatArray,
    start_gradient: FloatArray,
    out: FloatArray,
) -> None:
    if entries is None:
        multiply_rows(matrix, start, stop, state, start_gradient, out)
    else:
        multiply_columns(entries, matrix, start, stop, state, start_gradient, out)


@inner_kernel
def _count_rows(entries: SparseColumns | None, state: FloatArray) -> int:
    return state.shape[1] if entries is None else len(entries.sqrt_weights)
