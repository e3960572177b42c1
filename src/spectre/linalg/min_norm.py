"""Rank-revealing factorizations, and minimum-norm coefficients of dependent features.

Rank is judged on standardized features, so that it does not depend on their units.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
lazy from scipy.linalg import lapack, qr

from spectre.linalg.gram import RowBlockReader, compute_qr_factor, iterate_blocks
from spectre.runtime.types import EPS, FloatArray, IndexArray

# An eigenvalue below this fraction of the largest is recomputed from the rows, if those exist.
_MIN_ACCURATE_EIGENVALUE = 1e-9
# With this many features, and no eigenvalue between round-off and this fraction of the largest, a
# pass over blocks of this many rows replaces that.
_MIN_VERIFIED_SIZE, _MIN_SEPARATED_EIGENVALUE, _VERIFIED_BLOCK_ROWS = 100, 1e-6, 512
# A Cholesky pivot of a correlation matrix below this is round-off, from a dependent feature.
_RANK_TOLERANCE = 1e-12
# A pivot between `_RANK_TOLERANCE` and this leaves too few correct digits.
_MIN_STABLE_PIVOT = 1e-6
# The minimum norm in the user's units can require large terms that cancel. Beyond this growth of
# the standardized coefficients it would cost too many digits, and is not applied.
_MAX_COEF_GROWTH = 1e6
# Projecting again removes the error of the damped normal equations.
_PROJECTION_COUNT = 3


@dataclass(frozen=True)
class GramEigendecomposition:
    """The eigendecomposition of `AᵀA`, where `A` is s features divided by their `column_norms`."""

    column_norms: FloatArray
    eigenvalues: FloatArray
    """(rank,): those above round-off."""
    range_basis: FloatArray
    """(s, rank)"""
    null_basis: FloatArray
    """(s, s − rank)"""

    @classmethod
    def from_eigenpairs(
        cls,
        column_norms: FloatArray,
        eigenpairs: tuple[FloatArray, FloatArray],
        read_rows: RowBlockReader | None,
        row_count: int,
    ) -> GramEigendecomposition:
        """Split ascending `eigenpairs` by rank. If they are inaccurate, use the SVD of `A`."""
        (values, vectors), size = eigenpairs, len(column_norms)
        tolerance = 4 * EPS * size**0.5
        if read_rows is not None and values[0] < _MIN_ACCURATE_EIGENVALUE * values[-1]:
            tolerance = (EPS * max(size, row_count, 100)) ** 2
            null_basis = _verify_null_space(eigenpairs, read_rows, row_count, tolerance)
            if null_basis is not None:
                count = null_basis.shape[1]
                return cls(column_norms, values[count:], vectors[:, count:], null_basis)
            factor = compute_qr_factor(read_rows, row_count, np.zeros((size, size)))
            _, singular_values, right_vectors = np.linalg.svd(factor)
            values, vectors = singular_values**2, right_vectors.T
        is_nonzero = values > tolerance * values.max()
        return cls(
            column_norms, values[is_nonzero], vectors[:, is_nonzero], vectors[:, ~is_nonzero]
        )

    @property
    def is_singular(self) -> bool:
        return self.null_basis.size > 0

    @property
    def condition_number(self) -> float:
        """That of `A` on its range."""
        return float(np.sqrt(self.eigenvalues.max() / self.eigenvalues.min()))

    @property
    def whitening_matrix(self) -> FloatArray:
        """(rank, s): coefficient vectors whose predictions are orthonormal."""
        whitening = (self.range_basis / np.sqrt(self.eigenvalues)).T / self.column_norms
        return np.ascontiguousarray(whitening)

    @cached_property
    def redundant_indices(self) -> IndexArray:
        """The features whose removal keeps the span and leaves the rest well conditioned."""
        _, order = qr(self.null_basis.T, mode="r", pivoting=True)
        return np.asarray(order[: self.null_basis.shape[1]], np.int64)

    def minimize_norm(self, coef: FloatArray) -> FloatArray:
        """Return the coefficients (m, s) of minimum norm that have the predictions of `coef`."""
        # With one redundant feature in each vector, unrelated dependencies stay separate.
        basis = np.linalg.solve(self.null_basis[self.redundant_indices].T, self.null_basis.T)
        basis *= np.abs(basis) > min(1e3 * EPS * self.condition_number, 1e-9)
        return _project_to_min_norm(coef, basis, self.column_norms)


def _verify_null_space(
    eigenpairs: tuple[FloatArray, FloatArray],
    read_rows: RowBlockReader,
    row_count: int,
    tolerance: float,
) -> FloatArray | None:
    """Return the null basis if one pass shows that all small eigenvalues are zero, or else None."""
    values, vectors = eigenpairs
    count = int(np.count_nonzero(values < _MIN_SEPARATED_EIGENVALUE * values[-1]))
    if len(values) < _MIN_VERIFIED_SIZE or values[count - 1] > _RANK_TOLERANCE * values[-1]:
        return None
    basis, others = vectors[:, :count], vectors[:, count:]
    squared_norm, products = 0.0, np.zeros(basis.shape)
    for block in iterate_blocks(read_rows, slice(0, row_count), _VERIFIED_BLOCK_ROWS):
        images = block @ basis
        squared_norm, products = squared_norm + np.vdot(images, images), products + block.T @ images
    if not squared_norm <= tolerance * values[-1]:
        return None
    # This step of iterative refinement recovers the digits that the Gram matrix lost.
    return np.asarray(basis - others @ (others.T @ products / values[count:, None]))


def solve_pivoted_cholesky(gram: FloatArray, right_sides: FloatArray) -> FloatArray | None:
    """Return the minimum-norm solution of `coef @ gram = right_sides` (k, s), overwriting `gram`.

    Returns None if `gram` is too ill-conditioned for an accurate result.
    """
    column_norms = np.sqrt(gram.diagonal())
    gram /= column_norms
    gram /= column_norms[:, None]
    factor, order, rank, _ = lapack.dpstrf(gram.T, _RANK_TOLERANCE, overwrite_a=True)
    if factor[rank - 1, rank - 1] ** 2 < _MIN_STABLE_PIVOT:
        return None
    basic, redundant, triangle = order[:rank] - 1, order[rank:] - 1, factor[:rank, :rank]
    coef: FloatArray = np.zeros(right_sides.shape)
    coef[:, basic] = lapack.dpotrs(triangle, (right_sides / column_norms)[:, basic].T)[0].T
    coef /= column_norms
    if not len(redundant):
        return coef
    dependency_coef = lapack.dtrtrs(triangle, factor[:rank, rank:])[0].T
    null_basis = np.zeros((len(redundant), len(gram)))
    null_basis[:, basic] = -dependency_coef * (np.abs(dependency_coef) > _RANK_TOLERANCE)
    null_basis[np.arange(len(redundant)), redundant] = 1.0
    return _project_to_min_norm(coef, null_basis, column_norms)


def _project_to_min_norm(
    coef: FloatArray, null_basis: FloatArray, column_norms: FloatArray
) -> FloatArray:
    """Return `coef` (m, s) minus the combination of `null_basis` that minimizes its norm.

    `null_basis` (d, s) is in standardized units. It is never orthogonalized in the user's units,
    where round-off from features of a small scale would move those of a large scale.
    """
    basis = null_basis / column_norms
    basis /= np.linalg.norm(basis, axis=1, keepdims=True)
    # Elimination keeps unrelated dependencies exactly separate, which an SVD would not.
    damping = 16 * EPS * len(basis) * np.eye(len(basis))
    dual_basis = np.linalg.solve(basis @ basis.T + damping, basis)
    projected = coef
    for _ in range(_PROJECTION_COUNT):
        projected = projected - projected @ dual_basis.T @ basis
    is_stable = np.abs(projected) @ column_norms <= _MAX_COEF_GROWTH * np.abs(coef) @ column_norms
    return np.where(is_stable[:, None], projected, coef)
