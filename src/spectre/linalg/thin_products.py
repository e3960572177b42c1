"""The product of a few vectors with a matrix, where BLAS would spend half of its time packing."""

import numpy as np

from spectre.linalg.vector_kernels import add_products
from spectre.runtime.jit import kernel
from spectre.runtime.types import FloatArray

# The kernels are faster than BLAS for these numbers of vectors, if the matrix has contiguous rows
# or columns of at least this length.
_MIN_VECTORS, _MAX_VECTORS, MIN_CONTIGUOUS_LENGTH = 2, 16, 256
# A tile of each result has this many elements, so that they all stay in cache.
_TILE_LENGTH = 1024


def multiply_thin(vectors: FloatArray, matrix: FloatArray) -> FloatArray:
    """Return `vectors @ matrix`, for a contiguous `matrix` in either order."""
    is_row_major = matrix.flags.c_contiguous
    storage = matrix if is_row_major else matrix.T
    if not _MIN_VECTORS <= len(vectors) <= _MAX_VECTORS or storage.shape[1] < MIN_CONTIGUOUS_LENGTH:
        return vectors @ matrix
    product = np.zeros((len(vectors) + len(vectors) % 2, matrix.shape[1]))
    multiply = _combine_rows if is_row_major else _multiply_columns
    multiply(np.ascontiguousarray(vectors), storage, product)
    return product[: len(vectors)]


@kernel
def _multiply_columns(vectors: FloatArray, columns: FloatArray, out: FloatArray) -> None:
    """Keep the products of four vectors and three columns in registers."""
    last_vector, last_column = len(vectors) - 1, len(columns) - 1
    for j in range(0, len(columns), 3):
        j1, j2 = min(j + 1, last_column), min(j + 2, last_column)
        for i in range(0, len(vectors), 4):
            i1, i2, i3 = min(i + 1, last_vector), min(i + 2, last_vector), min(i + 3, last_vector)
            s0 = s1 = s2 = s3 = (0.0, 0.0, 0.0)
            for k in range(columns.shape[1]):
                entries = columns[j, k], columns[j1, k], columns[j2, k]
                s0 = add_products(s0, vectors[i, k], entries)
                s1 = add_products(s1, vectors[i1, k], entries)
                s2 = add_products(s2, vectors[i2, k], entries)
                s3 = add_products(s3, vectors[i3, k], entries)
            for row, sums in ((i, s0), (i1, s1), (i2, s2), (i3, s3)):
                out[row, j], out[row, j1], out[row, j2] = sums


@kernel
def _combine_rows(vectors: FloatArray, rows: FloatArray, out: FloatArray) -> None:
    """Add multiples of six rows to two results at a time. `out` has an even length."""
    f, last = np.empty((2, 6)), len(rows) - 1
    for start in range(0, rows.shape[1], _TILE_LENGTH):
        tile = slice(start, start + _TILE_LENGTH)
        for j in range(0, len(rows), 6):
            r0, r1, r2 = rows[j][tile], rows[min(j + 1, last)][tile], rows[min(j + 2, last)][tile]
            r3, r4 = rows[min(j + 3, last)][tile], rows[min(j + 4, last)][tile]
            r5 = rows[min(j + 5, last)][tile]
            for i in range(0, len(vectors), 2):
                for k in range(6):
                    f[0, k] = vectors[i, j + k] if j + k <= last else 0.0
                    f[1, k] = vectors[min(i + 1, len(vectors) - 1), j + k] if j + k <= last else 0.0
                a0, a1, a2, a3, a4, a5 = f[0, 0], f[0, 1], f[0, 2], f[0, 3], f[0, 4], f[0, 5]
                b0, b1, b2, b3, b4, b5 = f[1, 0], f[1, 1], f[1, 2], f[1, 3], f[1, 4], f[1, 5]
                first, second = out[i][tile], out[i + 1][tile]
                for k in range(len(r0)):
                    x0, x1, x2, x3, x4, x5 = r0[k], r1[k], r2[k], r3[k], r4[k], r5[k]
                    first[k] += a0 * x0 + a1 * x1 + a2 * x2 + a3 * x3 + a4 * x4 + a5 * x5
                    second[k] += b0 * x0 + b1 * x1 + b2 * x2 + b3 * x3 + b4 * x4 + b5 * x5
