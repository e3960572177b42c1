"""Proportional features with proportional penalties, which a solver can treat as one.

Rare words that occur in the same documents are an example. Coordinate descent is slow to divide a
coefficient among them, although the optimum is known: equal parts, or any if there is no ridge.
"""

from typing import NamedTuple

import numpy as np

from spectre.matrix.sparse import SparseMatrix
from spectre.matrix.sparse_products import multiply_transpose
from spectre.penalties.kernels import PenaltyArrays
from spectre.runtime.types import EPS, FloatArray, IndexArray

# Values within this fraction of their scale differ only by round-off.
_TOLERANCE = 32 * EPS


class Duplicates(NamedTuple):
    """A partition of s features into G sets, each of which its first feature represents."""

    representatives: IndexArray
    """(G,): their positions, by increasing column length, which keeps loops predictable."""
    labels: IndexArray
    """(s,): the set of each feature."""
    ratios: FloatArray
    """(s,): each column as a multiple of its representative."""
    shares: FloatArray
    """(s,): each coefficient as a multiple of the merged one."""

    @classmethod
    def from_features(
        cls, matrix: SparseMatrix, feature_indices: IndexArray, arrays: PenaltyArrays
    ) -> Duplicates:
        """Compare the unit columns by two random projections. `arrays` are of these features."""
        norms = np.where(arrays.column_norms > 0, arrays.column_norms, 1.0)
        vectors = np.random.default_rng(0).uniform(-1, 1, (2, matrix.shape[0]))
        projections = multiply_transpose(matrix.copy_columns(feature_indices), vectors) / norms
        scales = np.copysign(norms, projections[0])
        order = np.abs(projections[0]).argsort()
        keys = [
            *projections * np.sign(scales),
            arrays.l1_weights / norms,
            arrays.l2_weights / norms**2,
        ]
        table = np.array(keys)[:, order]
        limits = _TOLERANCE * np.vstack([np.ones((2, len(order))), table[2:]])
        is_first = ~(np.abs(np.diff(table, prepend=np.inf)) <= limits).all(axis=0)
        if len(arrays.bounds):
            is_bounded = np.isfinite(arrays.bounds[order]).any(axis=1)
            is_first |= is_bounded | np.roll(is_bounded, 1)
        labels = np.empty(len(order), np.int64)
        labels[order] = is_first.cumsum() - 1
        firsts, indptr = np.minimum.reduceat(order, is_first.nonzero()[0]), matrix.columns.indptr
        lengths = indptr[feature_indices[firsts] + 1] - indptr[feature_indices[firsts]]
        representatives = firsts[np.lexsort([firsts, lengths])]
        labels = labels[representatives].argsort()[labels]
        ratios = scales / scales[representatives][labels]
        is_representative = representatives[labels] == np.arange(len(labels))
        equal_shares = 1 / (np.bincount(labels)[labels] * ratios)
        shares = np.where(arrays.l2_weights > 0, equal_shares, is_representative)
        return cls(representatives, labels, ratios, shares)

    def merge_arrays(self, arrays: PenaltyArrays) -> PenaltyArrays:
        merged = arrays.select_features(self.representatives)
        return merged._replace(l2_weights=merged.l2_weights / np.bincount(self.labels))

    def merge_coef(self, coef: FloatArray) -> FloatArray:
        """Convert (1, s) to (1, G), with the same predictions."""
        return np.asarray(np.bincount(self.labels, coef[0] * self.ratios), np.float64)[None]

    def divide_coef(self, coef: FloatArray) -> FloatArray:
        """Convert (..., G) to (..., s)."""
        return coef[..., self.labels] * self.shares + 0.0
