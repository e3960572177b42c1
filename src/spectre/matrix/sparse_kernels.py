"""Passes over a sparse matrix in compressed column format."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spectre.runtime.jit import inner_kernel, kernel, ordered_kernel
from spectre.runtime.types import FloatArray, IndexArray

# Implicit centering loses the digits of `mean² / variance`. Beyond this ratio a column is centered
# explicitly, which costs little: nearly all of its weight is on stored entries already.
_MAX_SQUARED_MEAN_RATIO = 16.0


class SparseColumns(NamedTuple):
    """`Z = S − outer(sqrt_weights, mean)`, with `S` in CSC format and `|sqrt_weights| = 1`.

    The indices are unsigned, so that numba does not test each access for a negative index.
    """

    indptr: NDArray[np.uint64]
    indices: NDArray[np.uint32]
    data: FloatArray
    mean: FloatArray
    sqrt_weights: FloatArray

    def count_entries(self, feature_indices: IndexArray) -> int:
        return int((self.indptr[feature_indices + 1] - self.indptr[feature_indices]).sum())


@inner_kernel
def dot_column(matrix: SparseColumns, j: int, vector: FloatArray) -> float:
    """Return `S[:, j] @ vector`."""
    total = 0.0
    for entry in range(matrix.indptr[j], matrix.indptr[j + 1]):
        total += matrix.data[entry] * vector[matrix.indices[entry]]
    return total


@inner_kernel
def add_column(matrix: SparseColumns, j: int, scale: float, out: FloatArray) -> None:
    """Compute `out += scale * S[:, j]`."""
    for entry in range(matrix.indptr[j], matrix.indptr[j + 1]):
        out[matrix.indices[entry]] += scale * matrix.data[entry]


@kernel
def compute_statistics(
    raw: SparseColumns, center: bool
) -> tuple[FloatArray, FloatArray, IndexArray]:
    """Return each column's weighted mean, centered squared norm, and count of weighted entries.

    `raw` is unweighted, and its `mean` is ignored. The count is -1 for a column that must be
    centered explicitly.
    """
    size = len(raw.indptr) - 1
    means, squared_norms, counts = np.empty(size), np.empty(size), np.empty(size, np.int64)
    for j in range(size):
        mean, square, count = 0.0, 0.0, 0
        for entry in range(raw.indptr[j], raw.indptr[j + 1]):
            sqrt_weight = raw.sqrt_weights[raw.indices[entry]]
            value = sqrt_weight * raw.data[entry]
            mean += sqrt_weight * value
            square, count = square + value * value, count + (value != 0)
        means[j] = mean = mean if center else 0.0
        squared_norms[j] = square - mean * mean
        counts[j] = -1 if mean * mean > _MAX_SQUARED_MEAN_RATIO * squared_norms[j] else count
    return means, squared_norms, counts


@kernel
def copy_weighted_entries(raw: SparseColumns, counts: IndexArray, out: SparseColumns) -> None:
    """Write the nonzero weighted entries of each column whose count is not -1 to `out`."""
    for j in range(len(counts)):
        position = np.int64(out.indptr[j])
        if counts[j] < 0:
            continue
        for entry in range(raw.indptr[j], raw.indptr[j + 1]):
            value = raw.sqrt_weights[raw.indices[entry]] * raw.data[entry]
            if value != 0.0:
                out.indices[position], out.data[position] = raw.indices[entry], value
                position += 1


@kernel
def copy_unweighted_entries(
    matrix: SparseColumns, positions: IndexArray, feature_indices: IndexArray, out: SparseColumns
) -> None:
    """Write `S[:, feature_indices] / sqrt_weights` and an empty column to `out`.

    Row i becomes row `positions[i]`, which must not be negative if its weight is positive.
    """
    count = 0
    for i, j in enumerate(feature_indices):
        for entry in range(matrix.indptr[j], matrix.indptr[j + 1]):
            row = matrix.indices[entry]
            out.indices[count] = positions[row]
            out.data[count] = matrix.data[entry] / matrix.sqrt_weights[row]
            count += 1
        out.indptr[i + 1] = out.indptr[i + 2] = count


@kernel
def estimate_pair_count(matrix: SparseColumns, stride: int) -> float:
    """Estimate the pairs of entries that share a row, from every `stride`-th column."""
    row_counts, pair_count, sample_size = np.zeros(len(matrix.sqrt_weights), np.uint32), 0.0, 0
    for j in range(0, len(matrix.mean), stride):
        for entry in range(matrix.indptr[j], matrix.indptr[j + 1]):
            pair_count += row_counts[matrix.indices[entry]]
            row_counts[matrix.indices[entry]] += 1
            sample_size += 1
    return pair_count * (len(matrix.indices) / max(sample_size, 1)) ** 2


@kernel
def multiply_coef(
    matrix: SparseColumns, feature_indices: IndexArray, coef: FloatArray, out: FloatArray
) -> None:
    """Compute `out = coef @ Z[:, feature_indices].T`."""
    for fit_index in range(len(coef)):
        product, offset = out[fit_index], 0.0
        for i in range(len(feature_indices)):
            offset += coef[fit_index, i] * matrix.mean[feature_indices[i]]
        for i in range(len(product)):
            product[i] = -offset * matrix.sqrt_weights[i]
        for i in range(len(feature_indices)):
            if coef[fit_index, i] != 0.0:
                add_column(matrix, feature_indices[i], coef[fit_index, i], product)


@ordered_kernel
def multiply_batch(
    matrix: SparseColumns,
    start: int,
    stop: int,
    vectors: FloatArray,
    weighted_sums: FloatArray,
    out: FloatArray,
) -> None:
    """Compute `out[:, start:stop] = vectors.T @ Z[:, start:stop]`.

    `vectors` is (n, 8), so that the factors of one entry share a cache line. `weighted_sums` is
    `sqrt_weights @ vectors`.
    """
    for j in range(start, stop):
        s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = 0.0
        for entry in range(matrix.indptr[j], matrix.indptr[j + 1]):
            row, x = vectors[matrix.indices[entry]], matrix.data[entry]
            s0, s1, s2, s3 = s0 + x * row[0], s1 + x * row[1], s2 + x * row[2], s3 + x * row[3]
            s4, s5, s6, s7 = s4 + x * row[4], s5 + x * row[5], s6 + x * row[6], s7 + x * row[7]
        products = s0, s1, s2, s3, s4, s5, s6, s7
        for i in range(len(out)):
            out[i, j] = products[i] - matrix.mean[j] * weighted_sums[i]


@kernel
def multiply_vector(
    matrix: SparseColumns, start: int, stop: int, vector: FloatArray, out: FloatArray
) -> None:
    """Compute `out[start:stop] = vector @ S[:, start:stop]`."""
    for j in range(start, stop):
        out[j] = dot_column(matrix, j, vector)


@kernel
def accumulate_row_gram(
    matrix: SparseColumns,
    feature_indices: IndexArray,
    weights: FloatArray,
    lower: FloatArray,
    mean_term: FloatArray,
) -> None:
    """Add `tril(S diag(weights) Sᵀ)` to `lower`, and `S (weights * mean)` to `mean_term`."""
    for i, j in enumerate(feature_indices):
        add_column(matrix, j, weights[i] * matrix.mean[j], mean_term)
        for entry in range(matrix.indptr[j], matrix.indptr[j + 1]):
            row, value = lower[matrix.indices[entry]], weights[i] * matrix.data[entry]
            for other in range(matrix.indptr[j], entry + np.uint64(1)):
                row[matrix.indices[other]] += value * matrix.data[other]


@kernel
def transpose_columns(
    matrix: SparseColumns, feature_indices: IndexArray, out: SparseColumns
) -> None:
    """Write `S[:, feature_indices].T` to `out`, whose `indptr` is n + 2 zeros on entry."""
    indptr = out.indptr
    for j in feature_indices:
        for entry in range(matrix.indptr[j], matrix.indptr[j + 1]):
            indptr[matrix.indices[entry] + 2] += 1
    for i in range(2, len(indptr)):
        indptr[i] += indptr[i - 1]
    for i, j in enumerate(feature_indices):
        for entry in range(matrix.indptr[j], matrix.indptr[j + 1]):
            position = indptr[matrix.indices[entry] + 1]
            out.indices[position], out.data[position] = i, matrix.data[entry]
            indptr[matrix.indices[entry] + 1] += 1


@kernel
def fill_gram_rows(
    matrix: SparseColumns,
    feature_indices: IndexArray,
    transposed: SparseColumns,
    start: int,
    stop: int,
    gram: FloatArray,
) -> None:
    """Fill `gram[start:stop]` up to the diagonal, and its transpose, given `transpose_columns`."""
    for i in range(start, stop):
        for j in range(i + 1):
            gram[i, j] = -matrix.mean[feature_indices[i]] * matrix.mean[feature_indices[j]]
    for row_index in range(len(matrix.sqrt_weights)):
        for entry in range(transposed.indptr[row_index], transposed.indptr[row_index + 1]):
            position = transposed.indices[entry]
            if position >= stop:
                break
            if position >= start:
                value = transposed.data[entry]
                for other in range(transposed.indptr[row_index], entry + np.uint64(1)):
                    gram[position, transposed.indices[other]] += value * transposed.data[other]
    for j in range(stop):
        for i in range(max(start, j + 1), stop):
            gram[j, i] = gram[i, j]
