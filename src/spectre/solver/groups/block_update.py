"""The minimization over one group, given its diagonal block of the Hessian."""

from typing import NamedTuple

import numpy as np

from spectre.linalg.vector_kernels import dot
from spectre.penalties.bounds import clip_to_interval, get_interval
from spectre.penalties.group_kernels import (
    GroupArrays,
    compute_squared_norm,
    get_weights,
    solve_diagonal_group,
    solve_ridge_weight,
    threshold_gradient,
)
from spectre.penalties.kernels import solve_coordinate
from spectre.runtime.jit import ZERO, inner_kernel
from spectre.runtime.types import EPS, FloatArray, IndexArray
from spectre.solver.groups.hessian import GroupHessian

# The passes of coordinate descent within a group that has an L1 term or an active bound.
_PASS_COUNT = 3


class DiagonalBlocks(NamedTuple):
    """The Hessian of each group, with its eigenpairs."""

    offsets: IndexArray
    """(G + 1,): where each row-major block starts in `values` and `eigenvectors`."""
    values: FloatArray
    eigenvectors: FloatArray
    """One in each row."""
    eigenvalues: FloatArray
    """(s,)"""

    @classmethod
    def from_hessian(cls, hessian: GroupHessian, starts: IndexArray) -> DiagonalBlocks:
        sizes, offsets = starts[1:] - starts[:-1], np.zeros(len(starts), np.int64)
        (sizes * sizes).cumsum(out=offsets[1:])
        values = hessian.compute_blocks(starts, offsets)
        eigenvectors, eigenvalues = np.ones(len(values)), np.empty(starts[-1])
        eigenvalues[starts[:-1]] = values[offsets[:-1]]
        for size in set(sizes.tolist()) - {1}:
            groups = (sizes == size).nonzero()[0][:, None]
            indices = offsets[groups] + np.arange(size * size)
            spectra, vectors = np.linalg.eigh(values[indices].reshape(-1, size, size))
            # Smaller eigenvalues are round-off. Any upper bound on them gives a descent step.
            floors = size * EPS * spectra[:, -1:]
            eigenvalues[starts[groups] + np.arange(size)] = np.maximum(spectra, floors)
            eigenvectors[indices] = vectors.transpose(0, 2, 1).reshape(indices.shape)
        return cls(offsets, values, eigenvectors, eigenvalues)


class Workspace(NamedTuple):
    """Arrays (k, w) or (w,) for the groups, of which the largest has w columns."""

    target: FloatArray
    linear: FloatArray
    products: FloatArray
    curvatures: FloatArray

    @classmethod
    def create_empty(cls, output_count: int, width: int) -> Workspace:
        target, linear, products = np.empty((3, output_count, width))
        return cls(target, linear, products, np.empty(width))


@inner_kernel
def solve_group(
    coef: FloatArray,
    gradient: FloatArray,
    group: int,
    blocks: DiagonalBlocks,
    alpha: float,
    arrays: GroupArrays,
    workspace: Workspace,
) -> None:
    """Write the new coefficients of `group` to `workspace.target`."""
    start, size = arrays.starts[group], arrays.starts[group + 1] - arrays.starts[group]
    if size == 1:
        curvature = workspace.curvatures[0] = blocks.eigenvalues[start]
        for i in range(len(coef)):
            workspace.target[i, 0] = gradient[i, start] + curvature * coef[i, start]
        solve_diagonal_group(workspace.target, workspace.curvatures, group, alpha, arrays)
    elif arrays.l1_weights[group] > 0.0 or not _solve_in_eigenbasis(
        coef, gradient, group, blocks, alpha, arrays, workspace
    ):
        _descend_within_group(coef, gradient, group, blocks, alpha, arrays, workspace)


@inner_kernel
def _solve_in_eigenbasis(
    coef: FloatArray,
    gradient: FloatArray,
    group: int,
    blocks: DiagonalBlocks,
    alpha: float,
    arrays: GroupArrays,
    workspace: Workspace,
) -> bool:
    """Minimize exactly without the bounds, and return whether the result is within them."""
    start, offset = np.uint64(arrays.starts[group]), np.uint64(blocks.offsets[group])
    count = arrays.starts[group + 1] - arrays.starts[group]
    size = np.uint64(count)  # numba does not test an unsigned index for being negative.
    (target, linear, rotated, curvatures), vectors = workspace, blocks.eigenvectors
    for j in range(size):
        curvatures[j] = blocks.eigenvalues[start + j]
        for i in range(len(coef)):
            rotated_coef = rotated_gradient = 0.0
            for column in range(size):
                entry = vectors[offset + j * size + column]
                rotated_coef += entry * coef[i, start + column]
                rotated_gradient += entry * gradient[i, start + column]
            linear[i, j] = rotated_gradient + curvatures[j] * rotated_coef
            rotated[i, j], target[i, j] = rotated_coef, rotated_gradient
    weight, _, l2 = get_weights(arrays, group, alpha)
    norm = np.sqrt(compute_squared_norm(rotated, ZERO, count))
    ridge, is_feasible = (
        solve_ridge_weight(linear, curvatures, count, weight, l2, norm),
        True,
    )
    for i in range(len(coef)):
        # The round-off of a rotated step vanishes with the step, unlike that of a rotated solution.
        for j in range(size):
            linear[i, j] = (target[i, j] - ridge * rotated[i, j]) / (curvatures[j] + ridge)
            target[i, j] = coef[i, start + j] if ridge < np.inf else 0.0
        for j in range(size if ridge < np.inf else np.uint64(0)):
            step = linear[i, j]
            for column in range(size):
                target[i, column] += step * vectors[offset + j * size + column]
        for j in range(count if len(arrays.bounds) else 0):
            lower, upper = get_interval(arrays.bounds, arrays.starts[group] + j)
            is_feasible &= lower <= target[i, j] <= upper
    return is_feasible


@inner_kernel
def _descend_within_group(
    coef: FloatArray,
    gradient: FloatArray,
    group: int,
    blocks: DiagonalBlocks,
    alpha: float,
    arrays: GroupArrays,
    workspace: Workspace,
) -> None:
    """Test for zero exactly. Otherwise alternate a search along `w` with coordinate descent.

    The descent minimizes the bound `‖w‖ ≤ (‖w‖² / η + η) / 2`, at the current norm `η`.
    """
    start, size = arrays.starts[group], arrays.starts[group + 1] - arrays.starts[group]
    (weight, l1, l2), bounds = get_weights(arrays, group, alpha), arrays.bounds
    (target, linear, products, _), block = workspace, blocks.values[blocks.offsets[group] :]
    squared_excess = 0.0
    for i in range(len(coef)):
        for j in range(size):
            target[i, j] = coef[i, start + j]
        for j in range(size):
            products[i, j] = dot(block[j * size : (j + 1) * size], target[i])
            linear[i, j] = gradient[i, start + j] + products[i, j]
            squared_excess += threshold_gradient(linear[i, j], l1, bounds, start + j) ** 2
    for _ in range(_PASS_COUNT):
        norm = _scale_group(start, size, (weight, l1, l2), bounds, workspace)
        if squared_excess <= weight * weight or norm == 0.0:
            is_nonzero = squared_excess > weight * weight
            for i in range(len(coef)):
                for j in range(size):  # The direction of steepest descent from zero.
                    excess = threshold_gradient(linear[i, j], l1, bounds, start + j)
                    target[i, j] = excess if is_nonzero else 0.0
                for j in range(size):
                    products[i, j] = dot(block[j * size : (j + 1) * size], target[i])
            norm = _scale_group(start, size, (weight, l1, l2), bounds, workspace)
            if norm == 0.0:
                return
        ridge = l2 + weight / norm
        for j in range(size):
            curvature, interval = block[j * size + j], get_interval(bounds, start + j)
            for i in range(len(coef)):
                linear_term = linear[i, j] - products[i, j] + curvature * target[i, j]
                solution = solve_coordinate(linear_term, curvature, l1, ridge, interval)
                step, target[i, j] = solution - target[i, j], solution
                for column in range(size if step != 0.0 else 0):
                    products[i, column] += step * block[np.uint64(j * size + column)]


@inner_kernel
def _scale_group(
    start: int,
    size: int,
    weights: tuple[float, float, float],
    bounds: FloatArray,
    workspace: Workspace,
) -> float:
    """Move `workspace.target` to its best feasible multiple, and return its new norm."""
    (target, linear, products, _), (weight, l1, l2) = workspace, weights
    squared_norm, slope, curvature, max_factor = 0.0, 0.0, 0.0, np.inf
    for i in range(len(target)):
        for j in range(size):
            w = target[i, j]
            squared_norm, curvature = squared_norm + w * w, curvature + w * products[i, j]
            slope += w * linear[i, j] - l1 * abs(w)
            if len(bounds) and w != 0.0:
                max_factor = min(max_factor, bounds[start + j, 1 if w > 0.0 else 0] / w)
    slope, curvature = slope - weight * np.sqrt(squared_norm), curvature + l2 * squared_norm
    factor = slope / curvature if curvature > 0.0 else 1.0  # Round-off can leave no curvature.
    factor = min(factor, max_factor) if slope > 0.0 else 0.0
    for i in range(len(target)):
        for j in range(size):
            scaled = clip_to_interval(factor * target[i, j], get_interval(bounds, start + j))
            target[i, j], products[i, j] = scaled + 0.0, factor * products[i, j]
    return factor * np.sqrt(squared_norm)  # type: ignore[no-any-return]
