"""Passes over a dense matrix that center it and convert it to float64 as they read.

Each pass has one kernel for each memory order, so that it reads contiguously. The row-major kernels
take `X`, and the column-major ones `X.T`: C-contiguous, read-only, and float32 or float64. They
process the block `X[top:bottom, left:right]`, four rows or columns (`a` to `d`) at a time.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spectre.linalg.vector_kernels import Float4, add_products, add_scaled
from spectre.runtime.jit import ZERO, allocating_kernel, inner_kernel, kernel
from spectre.runtime.types import FloatArray, IndexArray

type Matrix = NDArray[np.floating]
type BlockRange = tuple[int, int, int, int]
type Index4 = tuple[int, int, int, int]

# The elements read from a row or column at a time: enough to stream, and few enough to stay in
# cache while several vectors are multiplied by them.
_ROW_CHUNK_SIZE, _COLUMN_CHUNK_SIZE = 2048, 16384


@inner_kernel
def _get_quarter_length(start: int, stop: int) -> int:
    return (stop - start + 3) // 4


@inner_kernel
def _get_four_indices(i: int, start: int, stop: int) -> Index4:
    """Return index i of each quarter of a range, or -1 (a harmless read) beyond its end.

    Memory serves four distant streams up to twice as fast as one.
    """
    quarter = _get_quarter_length(start, stop)
    a, b, c, d = start + i, start + i + quarter, start + i + 2 * quarter, start + i + 3 * quarter
    return a, b if b < stop else -1, c if c < stop else -1, d if d < stop else -1


@allocating_kernel
def _find_weighted_rows(sqrt_weights: FloatArray, top: int, bottom: int) -> IndexArray:
    """Return the rows of positive weight, so that a fold's passes read no others."""
    rows, count = np.empty(bottom - top, np.int64), 0
    for i in range(top, bottom):
        rows[count] = i
        count += sqrt_weights[i] != 0.0
    return rows[:count]


@inner_kernel
def _get_four_rows(rows: IndexArray, i: int) -> Index4:
    """Return the elements of `rows` at `_get_four_indices`."""
    a, b, c, d = _get_four_indices(i, ZERO, len(rows))
    return rows[a], rows[b] if b >= 0 else b, rows[c] if c >= 0 else c, rows[d] if d >= 0 else d


@inner_kernel
def _gather_four(values: FloatArray, indices: Index4) -> Float4:
    a, b, c, d = indices
    return values[a], values[b] * (b >= 0), values[c] * (c >= 0), values[d] * (d >= 0)


@inner_kernel
def _scatter_add_four(values: FloatArray, indices: Index4, sums: Float4) -> None:
    for k in range(4):
        if indices[k] >= 0:
            values[indices[k]] += sums[k]


@kernel
def _accumulate_moments_row_major(
    X: Matrix,
    block_range: BlockRange,
    shift: FloatArray,
    sqrt_weights: FloatArray,
    vector: FloatArray,
    sums: FloatArray,
) -> None:
    top, bottom, left, right = block_range
    linear_sum, square_sum, product_sum = (
        sums[0, left:right],
        sums[1, left:right],
        sums[2, left:right],
    )
    center, rows = shift[left:right], _find_weighted_rows(sqrt_weights, top, bottom)
    for step in range(_get_quarter_length(ZERO, len(rows))):
        indices = i, i1, i2, i3 = _get_four_rows(rows, step)
        a, b, c, d = X[i, left:right], X[i1, left:right], X[i2, left:right], X[i3, left:right]
        ra, rb, rc, rd = _gather_four(sqrt_weights, indices)
        ta, tb, tc, td = _gather_four(vector, indices)
        for j in range(len(center)):
            x = center[j]
            za, zb, zc, zd = (a[j] - x) * ra, (b[j] - x) * rb, (c[j] - x) * rc, (d[j] - x) * rd
            linear_sum[j] += za * ra + zb * rb + zc * rc + zd * rd
            square_sum[j] += za * za + zb * zb + zc * zc + zd * zd
            product_sum[j] += za * ta + zb * tb + zc * tc + zd * td


@kernel
def _accumulate_moments_column_major(
    XT: Matrix,
    block_range: BlockRange,
    shift: FloatArray,
    sqrt_weights: FloatArray,
    vector: FloatArray,
    sums: FloatArray,
) -> None:
    top, bottom, left, right = block_range
    for start in range(top, bottom, _COLUMN_CHUNK_SIZE):
        stop = min(start + _COLUMN_CHUNK_SIZE, bottom)
        chunk_weights, chunk_vector = sqrt_weights[start:stop], vector[start:stop]
        for j in range(left, right):
            column, center = XT[j, start:stop], shift[j]
            linear_sum = square_sum = product_sum = 0.0
            for i in range(len(column)):
                z = (column[i] - center) * chunk_weights[i]
                linear_sum += z * chunk_weights[i]
                square_sum += z * z
                product_sum += z * chunk_vector[i]
            sums[0, j] += linear_sum
            sums[1, j] += square_sum
            sums[2, j] += product_sum


@kernel
def _gather_block_row_major(
    X: Matrix,
    rows: IndexArray,
    columns: IndexArray,
    positions: IndexArray,
    mean: FloatArray,
    sqrt_weights: FloatArray,
    out: Matrix,
) -> Matrix:
    block = out.reshape((len(rows), len(out) // len(rows)))
    is_contiguous = True
    for j in range(len(columns)):
        is_contiguous &= columns[j] == columns[0] + j and positions[j] == j
    for step in range(_get_quarter_length(ZERO, len(rows))):
        i, i1, i2, i3 = _get_four_indices(step, ZERO, len(rows))
        a, b, c, d = X[rows[i]], X[rows[i1]], X[rows[i2]], X[rows[i3]]
        oa, ob, oc, od = block[i], block[i1], block[i2], block[i3]
        ra, rb, rc, rd = sqrt_weights[i], sqrt_weights[i1], sqrt_weights[i2], sqrt_weights[i3]
        if is_contiguous:
            left = np.uint64(columns[0] if len(columns) else 0)
            for j in range(len(columns)):
                k, x = left + np.uint64(j), mean[j]
                z = (a[k] - x) * ra, (b[k] - x) * rb, (c[k] - x) * rc, (d[k] - x) * rd
                oa[j], ob[j], oc[j], od[j] = z
        else:
            for j in range(len(columns)):
                k, x, position = np.uint64(columns[j]), mean[j], np.uint64(positions[j])
                z = (a[k] - x) * ra, (b[k] - x) * rb, (c[k] - x) * rc, (d[k] - x) * rd
                oa[position], ob[position], oc[position], od[position] = z
    return block


@kernel
def _gather_block_column_major(
    XT: Matrix,
    rows: IndexArray,
    columns: IndexArray,
    positions: IndexArray,
    mean: FloatArray,
    sqrt_weights: FloatArray,
    out: Matrix,
) -> Matrix:
    block = out.reshape((len(out) // len(rows), len(rows)))
    for j in range(len(columns)):
        column, out_column, center = XT[columns[j]], block[positions[j]], mean[j]
        if rows[-1] - rows[0] < len(rows):
            contiguous_rows = column[rows[0] :]
            for i in range(len(rows)):
                out_column[i] = (contiguous_rows[i] - center) * sqrt_weights[i]
        else:
            for i in range(len(rows)):
                out_column[i] = (column[np.uint64(rows[i])] - center) * sqrt_weights[i]
    return block.T


@inner_kernel
def _load_four(values: FloatArray, i: int) -> Float4:
    return values[i, 0], values[i, 1], values[i, 2], values[i, 3]


@inner_kernel
def _dot_four(a: Float4, b: Float4) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]


@inner_kernel
def _add_four_rows(
    total: FloatArray, mean: FloatArray, scale: Float4, a: Matrix, b: Matrix, c: Matrix, d: Matrix
) -> None:
    va, vb, vc, vd = scale
    for j in range(len(total)):
        x = mean[j]
        total[j] += (a[j] - x) * va + (b[j] - x) * vb + (c[j] - x) * vc + (d[j] - x) * vd


@kernel
def _accumulate_products_row_major(
    X: Matrix,
    block_range: BlockRange,
    mean: FloatArray,
    sqrt_weights: FloatArray,
    vectors: FloatArray,
    out: FloatArray,
) -> None:
    top, bottom, left, right = block_range
    scales, rows = np.empty((len(vectors), 4)), _find_weighted_rows(sqrt_weights, top, bottom)
    for start in range(left, right, _ROW_CHUNK_SIZE):
        stop = min(start + _ROW_CHUNK_SIZE, right)
        for step in range(_get_quarter_length(ZERO, len(rows))):
            indices = i, i1, i2, i3 = _get_four_rows(rows, step)
            a, b, c, d = X[i, start:stop], X[i1, start:stop], X[i2, start:stop], X[i3, start:stop]
            ra, rb, rc, rd = _gather_four(sqrt_weights, indices)
            center, batched_count = mean[start:stop], len(vectors) - len(vectors) % 4
            for m in range(len(vectors)):
                v = vectors[m]
                scales[m, 0], scales[m, 1] = v[i] * ra, v[i1] * rb
                scales[m, 2], scales[m, 3] = v[i2] * rc, v[i3] * rd
            for m in range(0, batched_count, 4):
                o0, o1 = out[m, start:stop], out[m + 1, start:stop]
                o2, o3 = out[m + 2, start:stop], out[m + 3, start:stop]
                s0, s1, s2, s3 = (
                    _load_four(scales, m),
                    _load_four(scales, m + 1),
                    _load_four(scales, m + 2),
                    _load_four(scales, m + 3),
                )
                for j in range(len(center)):
                    z = (a[j] - center[j], b[j] - center[j], c[j] - center[j], d[j] - center[j])
                    o0[j], o1[j], o2[j], o3[j] = (
                        o0[j] + _dot_four(s0, z),
                        o1[j] + _dot_four(s1, z),
                        o2[j] + _dot_four(s2, z),
                        o3[j] + _dot_four(s3, z),
                    )
            for m in range(batched_count, len(vectors)):
                _add_four_rows(out[m, start:stop], center, _load_four(scales, m), a, b, c, d)


@kernel
def _accumulate_products_column_major(
    XT: Matrix,
    block_range: BlockRange,
    mean: FloatArray,
    sqrt_weights: FloatArray,
    vectors: FloatArray,
    out: FloatArray,
) -> None:
    top, bottom, left, right = block_range
    for start in range(top, bottom, _COLUMN_CHUNK_SIZE):
        stop = min(start + _COLUMN_CHUNK_SIZE, bottom)
        chunk_weights = sqrt_weights[start:stop]
        for step in range(_get_quarter_length(left, right)):
            indices = j, j1, j2, j3 = _get_four_indices(step, left, right)
            a, b = XT[j, start:stop], XT[j1, start:stop]
            c, d = XT[j2, start:stop], XT[j3, start:stop]
            xa, xb, xc, xd = mean[j], mean[j1], mean[j2], mean[j3]
            batched_count = len(vectors) - len(vectors) % 3
            for m in range(0, batched_count, 3):
                v0, v1 = vectors[m, start:stop], vectors[m + 1, start:stop]
                v2 = vectors[m + 2, start:stop]
                s0 = s1 = s2 = s3 = (0.0, 0.0, 0.0)
                for i in range(len(chunk_weights)):
                    r = chunk_weights[i]
                    z = v0[i] * r, v1[i] * r, v2[i] * r
                    s0, s1 = add_products(s0, a[i] - xa, z), add_products(s1, b[i] - xb, z)
                    s2, s3 = add_products(s2, c[i] - xc, z), add_products(s3, d[i] - xd, z)
                for k in range(3):
                    _scatter_add_four(out[m + k], indices, (s0[k], s1[k], s2[k], s3[k]))
            for m in range(batched_count, len(vectors)):
                vector = vectors[m, start:stop]
                sa = sb = sc = sd = 0.0
                for i in range(len(vector)):
                    v = vector[i] * chunk_weights[i]
                    sa += (a[i] - xa) * v
                    sb += (b[i] - xb) * v
                    sc += (c[i] - xc) * v
                    sd += (d[i] - xd) * v
                _scatter_add_four(out[m], indices, (sa, sb, sc, sd))


@kernel
def multiply_residual(
    X: Matrix,
    row_range: tuple[int, int],
    mean: FloatArray,
    sqrt_weights: FloatArray,
    coef: FloatArray,
    residual: FloatArray,
    out: FloatArray,
) -> None:
    """Compute `residual -= Z @ coef` and `out += residual @ Z` in one pass over row-major `X`."""
    weighted_rows = _find_weighted_rows(sqrt_weights, row_range[0], row_range[1])
    for step in range(_get_quarter_length(ZERO, len(weighted_rows))):
        indices = i, i1, i2, i3 = _get_four_rows(weighted_rows, step)
        a, b, c, d = X[i], X[i1], X[i2], X[i3]
        sa = sb = sc = sd = 0.0
        for j in range(len(coef)):
            x, w = mean[j], coef[j]
            sa += (a[j] - x) * w
            sb += (b[j] - x) * w
            sc += (c[j] - x) * w
            sd += (d[j] - x) * w
        ra, rb, rc, rd = _gather_four(sqrt_weights, indices)
        _scatter_add_four(residual, indices, (-ra * sa, -rb * sb, -rc * sc, -rd * sd))
        scale = (residual[i] * ra, residual[i1] * rb, residual[i2] * rc, residual[i3] * rd)
        _add_four_rows(out, mean, scale, a, b, c, d)


@kernel
def subtract_outer(out: FloatArray, start: int, left: FloatArray, right: FloatArray) -> None:
    """Subtract `outer(left, right)` from the columns of `out` that begin at `start`."""
    for i in range(len(left)):
        add_scaled(out[i, start : start + len(right)], -left[i], right)


class DenseKernels(NamedTuple):
    """The kernels for one memory order. `Z` is `sqrt_weights * (X − shift)`, or `− mean`."""

    accumulate_moments: Callable[
        [Matrix, BlockRange, FloatArray, FloatArray, FloatArray, FloatArray], None
    ]
    """Adds `sqrt_weights @ Z`, the column sums of `Z²`, and `vector @ Z` to the rows of `sums`."""
    gather_block: Callable[
        [Matrix, IndexArray, IndexArray, IndexArray, FloatArray, FloatArray, Matrix], Any
    ]
    """Writes `Z[rows, columns]` to `out` at `positions`, given the block's `mean` and weights."""
    accumulate_products: Callable[
        [Matrix, BlockRange, FloatArray, FloatArray, FloatArray, FloatArray], None
    ]
    """Adds `vectors @ Z` to `out`."""


ROW_MAJOR_KERNELS = DenseKernels(
    _accumulate_moments_row_major, _gather_block_row_major, _accumulate_products_row_major
)
COLUMN_MAJOR_KERNELS = DenseKernels(
    _accumulate_moments_column_major, _gather_block_column_major, _accumulate_products_column_major
)
