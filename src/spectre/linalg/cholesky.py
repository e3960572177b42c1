"""A Cholesky factor `L Lᵀ = G[S, S] + ridge` that adds or removes a feature of `S` in O(s²)."""

from typing import NamedTuple

import numpy as np

from spectre.linalg.vector_kernels import add_four_scaled, add_products, copy_vector, dot
from spectre.runtime.jit import ZERO, allocating_kernel, inner_kernel, kernel
from spectre.runtime.types import FloatArray, IndexArray

# A feature whose pivot is below this fraction of its diagonal entry is nearly dependent on earlier
# ones. Several such pivots would compound their round-off until the factor is meaningless.
_RANK_TOLERANCE = 1e-10
# The smallest relative pivot that is not round-off.
_MIN_PIVOT = 1e-14
# The features that are appended in one pass over the factor. Their rows must stay in cache.
_PANEL_SIZE = 24


class CholeskyFactor(NamedTuple):
    """Row i of `L` starts at `packed[i (i + 1) / 2]`, and belongs to feature `order[i]`."""

    packed: FloatArray
    order: IndexArray
    size: IndexArray
    """(1,): the number of rows in use."""
    alpha: FloatArray
    """(1,): the alpha whose ridge term the factor includes."""

    @classmethod
    def create_empty(cls) -> CholeskyFactor:
        return cls(np.empty(0), np.empty(0, np.int64), np.zeros(1, np.int64), np.zeros(1))

    def reserve_capacity(self, capacity: int) -> CholeskyFactor:
        """Return this factor with storage for `capacity` features."""
        if capacity <= len(self.order):
            return self
        size = int(self.size[0])
        entry_count = size * (size + 1) // 2
        packed, order = np.empty(capacity * (capacity + 1) // 2), np.empty(capacity, np.int64)
        packed[:entry_count], order[:size] = self.packed[:entry_count], self.order[:size]
        return CholeskyFactor(packed, order, self.size, self.alpha)


@inner_kernel
def _get_offset(row_index: int) -> int:
    return row_index * (row_index + 1) // 2


@inner_kernel
def solve_lower(packed: FloatArray, vector: FloatArray, start: int, stop: int) -> None:
    """Solve rows `start:stop` of `L z = vector` in place, given the solution before `start`."""
    for i in range(start, stop):
        offset = _get_offset(i)
        vector[i] = (vector[i] - dot(packed[offset : offset + i], vector)) / packed[offset + i]


@inner_kernel
def solve_upper(packed: FloatArray, vector: FloatArray, size: int) -> None:
    """Solve `Lᵀ x = vector[:size]` in place, four rows at a time."""
    while size > 0:
        start = max(size - 4, 0)
        for i in range(size - 1, start - 1, -1):
            offset = _get_offset(i)
            vector[i] /= packed[offset + i]
            for j in range(start, i):
                vector[j] -= vector[i] * packed[offset + j]
        if start > 0:
            add_four_scaled(
                vector[:start],
                (-vector[start], -vector[start + 1], -vector[start + 2], -vector[start + 3]),
                packed[_get_offset(start) :],
                packed[_get_offset(start + 1) :],
                packed[_get_offset(start + 2) :],
                packed[_get_offset(start + 3) :],
            )
        size = start


@inner_kernel
def _solve_lower_4x3(packed: FloatArray, start: int, vectors: FloatArray) -> None:
    """Apply `solve_lower` on rows `start : start + 4` to three vectors, with sums in registers."""
    v0, v1, v2 = vectors[0], vectors[1], vectors[2]
    a, b = packed[_get_offset(start) :], packed[_get_offset(start + 1) :]
    c, d = packed[_get_offset(start + 2) :], packed[_get_offset(start + 3) :]
    s0 = s1 = s2 = s3 = (0.0, 0.0, 0.0)
    for j in range(start):
        entries = (v0[j], v1[j], v2[j])
        s0, s1 = add_products(s0, a[j], entries), add_products(s1, b[j], entries)
        s2, s3 = add_products(s2, c[j], entries), add_products(s3, d[j], entries)
    j = start
    for i in range(3):
        x0 = (vectors[i, j] - s0[i]) / a[j]
        x1 = (vectors[i, j + 1] - s1[i] - b[j] * x0) / b[j + 1]
        x2 = (vectors[i, j + 2] - s2[i] - c[j] * x0 - c[j + 1] * x1) / c[j + 2]
        x3 = vectors[i, j + 3] - s3[i] - d[j] * x0 - d[j + 1] * x1 - d[j + 2] * x2
        vectors[i, j], vectors[i, j + 1], vectors[i, j + 2] = x0, x1, x2
        vectors[i, j + 3] = x3 / d[j + 3]


@allocating_kernel
def append_features(
    factor: CholeskyFactor,
    gram: FloatArray,
    l2_weights: FloatArray,
    feature_indices: IndexArray,
    required_count: int,
) -> None:
    """Append features to `factor`, skipping dependent ones after the first `required_count`.

    A required dependent feature gets the minimum pivot. The next Newton step then follows the
    null direction until one coefficient reaches zero and is removed.
    """
    packed, order = factor.packed, factor.order
    panel = np.empty((_PANEL_SIZE, factor.size[0] + len(feature_indices)))
    for start in range(0, len(feature_indices), _PANEL_SIZE):
        panel_size, old_size = min(_PANEL_SIZE, len(feature_indices) - start), factor.size[0]
        for i in range(panel_size + -panel_size % 3):
            gram_row = gram[feature_indices[start + min(i, panel_size - 1)]]
            for j in range(old_size):
                panel[i, j] = gram_row[order[j]]
        solved_count = old_size - old_size % 4
        for j in range(0, solved_count, 4):
            for i in range(0, panel_size, 3):
                _solve_lower_4x3(packed, j, panel[i : i + 3])
        for i in range(panel_size):
            feature, row, size = feature_indices[start + i], panel[i], factor.size[0]
            for j in range(old_size, size):
                row[j] = gram[feature, order[j]]
            solve_lower(packed, row, solved_count, size)
            diagonal = gram[feature, feature] + factor.alpha[0] * l2_weights[feature]
            pivot = diagonal - dot(row[:size], row)
            if pivot > _RANK_TOLERANCE * diagonal or start + i < required_count:
                row[size] = np.sqrt(max(abs(pivot), _MIN_PIVOT * diagonal))
                copy_vector(packed[_get_offset(size) : _get_offset(size + 1)], row)
                order[size] = feature
                factor.size[0] = size + 1


@allocating_kernel
def remove_row(factor: CholeskyFactor, row_index: int, solution: FloatArray) -> None:
    """Remove a row by Givens rotations, and update `solution = L⁻¹ b` for the remaining rows."""
    packed, size = factor.packed, factor.size[0] - 1
    cosines, sines = np.empty(size - row_index), np.empty(size - row_index)
    for start in range(row_index, size, 2):
        # The rotations of one row depend on each other, so two rows are interleaved.
        rotation_count, pair_size = start - row_index, min(2, size - start)
        upper = packed[_get_offset(start + 1) + row_index :]
        lower = packed[_get_offset(start + pair_size) + row_index :]
        carries = upper[0], lower[0]
        for j in range(rotation_count):
            cos, sin, u, v = cosines[j], sines[j], upper[j + 1], lower[j + 1]
            upper[j], lower[j] = cos * carries[0] + sin * u, cos * carries[1] + sin * v
            carries = cos * u - sin * carries[0], cos * v - sin * carries[1]
        for offset in range(pair_size):
            i, carry = start + offset, carries[offset]
            row = packed[_get_offset(i + 1) :]
            if offset:
                cos, sin = cosines[rotation_count], sines[rotation_count]
                row[start], carry = cos * carry + sin * row[i], cos * row[i] - sin * carry
            row[i] = norm = np.sqrt(carry * carry + row[i + 1] * row[i + 1])
            cos, sin = carry / norm, row[i + 1] / norm
            cosines[i - row_index], sines[i - row_index] = cos, sin
            solution[i], solution[i + 1] = (
                cos * solution[i] + sin * solution[i + 1],
                cos * solution[i + 1] - sin * solution[i],
            )
            copy_vector(packed[_get_offset(i) : _get_offset(i + 1)], row)
            factor.order[i] = factor.order[i + 1]
    factor.size[0] = size


def solve_cholesky(lower_factor: FloatArray, vector: FloatArray) -> FloatArray:
    """Return the solution of `L Lᵀ x = vector` for a square `L`, faster than `cho_solve`."""
    solution = vector.copy()
    _solve_square_factor(np.ascontiguousarray(lower_factor), solution)
    return solution


@kernel
def _solve_square_factor(lower_factor: FloatArray, vector: FloatArray) -> None:
    packed, offset = np.empty(len(vector) * (len(vector) + 1) // 2), 0
    for i in range(len(vector)):
        copy_vector(packed[offset : offset + i + 1], lower_factor[i, : i + 1])
        offset += i + 1
    solve_lower(packed, vector, ZERO, len(vector))
    solve_upper(packed, vector, len(vector))
