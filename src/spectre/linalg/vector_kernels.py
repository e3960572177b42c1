"""Vector loops for kernels. They avoid BLAS, whose call overhead and threads would cost more."""

from spectre.runtime.jit import inner_kernel
from spectre.runtime.types import FloatArray

type Float3 = tuple[float, float, float]
type Float4 = tuple[float, float, float, float]


@inner_kernel
def dot(left: FloatArray, right: FloatArray) -> float:
    """Return `left @ right[: len(left)]`."""
    total = 0.0
    for i in range(len(left)):
        total += left[i] * right[i]
    return total


@inner_kernel
def add_scaled(out: FloatArray, scale: float, source: FloatArray) -> None:
    """Compute `out += scale * source[: len(out)]`."""
    for i in range(len(out)):
        out[i] += scale * source[i]


@inner_kernel
def add_four_scaled(
    out: FloatArray, scales: Float4, a: FloatArray, b: FloatArray, c: FloatArray, d: FloatArray
) -> None:
    """Apply `add_scaled` for four source vectors, with one read and write of `out`."""
    for i in range(len(out)):
        out[i] += scales[0] * a[i] + scales[1] * b[i] + scales[2] * c[i] + scales[3] * d[i]


@inner_kernel
def copy_vector(out: FloatArray, source: FloatArray) -> None:
    """Compute `out[:] = source[: len(out)]`, a statement that numba takes seconds to compile."""
    for i in range(len(out)):
        out[i] = source[i]


@inner_kernel
def add_products(sums: Float3, scale: float, values: Float3) -> Float3:
    """Return `sums + scale * values`. Four such sums and their operands fill AVX2's registers."""
    return sums[0] + scale * values[0], sums[1] + scale * values[1], sums[2] + scale * values[2]
