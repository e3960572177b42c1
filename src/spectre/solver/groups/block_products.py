"""Products of a few rows of a matrix with k vectors. Each loop shares its loads among sums."""

import numpy as np

from spectre.runtime.jit import inner_kernel
from spectre.runtime.types import FloatArray


@inner_kernel
def _multiply_five_rows(
    vectors: FloatArray, index: int, others: FloatArray, first: int, last: int
) -> tuple[float, float, float, float, float]:
    """Multiply `vectors[index]` by five rows of `others` from `first` on, repeating row `last`."""
    i, a, b = np.uint64(index), np.uint64(first), np.uint64(min(first + 1, last))
    c, d = np.uint64(min(first + 2, last)), np.uint64(min(first + 3, last))
    e = np.uint64(min(first + 4, last))
    s0 = s1 = s2 = s3 = s4 = vectors.dtype.type(0.0)
    for j in range(vectors.shape[1]):
        value = vectors[i, j]
        s0, s1, s2 = s0 + value * others[a, j], s1 + value * others[b, j], s2 + value * others[c, j]
        s3, s4 = s3 + value * others[d, j], s4 + value * others[e, j]
    return s0, s1, s2, s3, s4


@inner_kernel
def multiply_rows(
    matrix: FloatArray,
    start: int,
    stop: int,
    vectors: FloatArray,
    base: FloatArray,
    out: FloatArray,
) -> None:
    """Compute the columns `start:stop` of `out = base + vectors @ matrix.T`."""
    if len(vectors) > min(stop - start, 4):
        for j in range(start, stop):
            for i in range(0, len(vectors), 5):
                sums = _multiply_five_rows(matrix, j, vectors, i, len(vectors) - 1)
                for offset in range(min(5, len(vectors) - i)):
                    out[i + offset, j] = base[i + offset, j] + sums[offset]
        return
    for j in range(start, stop, 5):
        for i in range(len(vectors)):
            sums = _multiply_five_rows(vectors, i, matrix, j, stop - 1)
            for offset in range(min(5, stop - j)):
                out[i, j + offset] = base[i, j + offset] + sums[offset]


@inner_kernel
def subtract_rows(
    matrix: FloatArray, start: int, size: int, steps: FloatArray, out: FloatArray
) -> None:
    """Compute `out -= steps[:, :size] @ matrix[start : start + size]`."""
    convert = out.dtype.type
    for j in range(0, size - size % 5, 5):
        row = np.uint64(start + j)
        a, b, c, d = row + np.uint64(1), row + np.uint64(2), row + np.uint64(3), row + np.uint64(4)
        for i in range(len(out)):
            s0, s1, s2 = convert(steps[i, j]), convert(steps[i, j + 1]), convert(steps[i, j + 2])
            s3, s4 = convert(steps[i, j + 3]), convert(steps[i, j + 4])
            for k in range(out.shape[1]):
                total = s0 * matrix[row, k] + s1 * matrix[a, k] + s2 * matrix[b, k]
                out[i, k] -= total + s3 * matrix[c, k] + s4 * matrix[d, k]
    for j in range(size - size % 5, size):
        row = np.uint64(start + j)
        for i in range(len(out)):
            step = convert(steps[i, j])
            for k in range(out.shape[1]):
                out[i, k] -= step * matrix[row, k]
