"""`exp` and `log1p` as polynomials, so that a kernel's loop over rows is vectorized.

numba calls the scalar C library, as NumPy does on processors without AVX-512. Both functions have
a relative error of a few eps.
"""

from math import factorial

import numpy as np

from spectre.runtime.jit import inline_kernel

# Smaller arguments give `exp(MIN_EXPONENT)`. It is negligible in any sum, keeps a curvature
# positive, and its square is not subnormal, which would slow down a matrix product.
MIN_EXPONENT = -300.0
_MAX_EXPONENT = 709.0
# The first term has trailing zero bits, so that its product with an exponent is exact.
_LOG_2_HIGH, _LOG_2_LOW = 0.6931471803691238, 1.9082149292705877e-10
_ROUNDING_SHIFT = 1.5 * 2.0**52 + 1023.0
_EXP_SERIES = tuple(1 / factorial(degree) for degree in range(1, 13))
_ATANH_SERIES = (*(2 / degree for degree in range(1, 20, 2)), 0.0, 0.0)


@inline_kernel
def _evaluate_polynomial(c: tuple[float, ...], x: float) -> float:
    """Evaluate 12 coefficients by Estrin's scheme, whose operations can overlap in time."""
    x2 = x * x
    low = (c[0] + c[1] * x) + (c[2] + c[3] * x) * x2
    middle = (c[4] + c[5] * x) + (c[6] + c[7] * x) * x2
    high = (c[8] + c[9] * x) + (c[10] + c[11] * x) * x2
    return low + (middle + high * (x2 * x2)) * (x2 * x2)


@inline_kernel
def compute_exp(x: float) -> float:
    """Return `exp(max(x, MIN_EXPONENT))`."""
    clipped = x if x > MIN_EXPONENT else MIN_EXPONENT
    # Adding this rounds to an integer, and leaves the biased exponent in the low bits.
    shifted = clipped * 1.4426950408889634 + _ROUNDING_SHIFT
    exponent = shifted - _ROUNDING_SHIFT
    remainder = clipped - exponent * _LOG_2_HIGH - exponent * _LOG_2_LOW
    power = np.uint64(np.float64(shifted).view(np.uint64) << np.uint64(52)).view(np.float64)
    value = power + (power * remainder) * _evaluate_polynomial(_EXP_SERIES, remainder)
    return value if x <= _MAX_EXPONENT else np.inf


@inline_kernel
def compute_log1p(x: float) -> float:
    """Return `log(1 + x)` for `0 ≤ x ≤ 1`, from the series of `2 atanh((a − 1) / (a + 1))`."""
    is_halved = 1.0 if x > 0.4142135623730951 else 0.0
    ratio = (x - is_halved) / (x + (2.0 + is_halved))
    # The constant keeps powers of a tiny ratio from being subnormal, which is slow.
    series = _evaluate_polynomial(_ATANH_SERIES, ratio * ratio + 1e-30)
    return ratio * series + is_halved * (_LOG_2_HIGH + _LOG_2_LOW)
