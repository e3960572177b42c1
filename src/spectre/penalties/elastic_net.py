"""The elastic net, in which each coefficient is its own group."""

import numpy as np

from spectre.penalties import kernels
from spectre.penalties.base import NormTerms, Penalty
from spectre.penalties.kernels import GapTerms, PenaltyArrays
from spectre.runtime.jit import kernel
from spectre.runtime.types import BoolArray, FloatArray, IndexArray


class ElasticNetPenalty(Penalty):
    is_separable = True

    def split_l1_term(self) -> NormTerms:
        count = len(self.l1_weights)
        return NormTerms(self.l1_weights, np.zeros(count), np.arange(count))

    def compute_value(self, coef: FloatArray) -> FloatArray:
        magnitudes = np.abs(coef)
        terms = np.vecdot(magnitudes, self.l1_weights + 0.5 * self.l2_weights * magnitudes)
        return np.asarray(terms.sum(axis=-1))

    def compute_dual_norms(self, negative_gradient: FloatArray) -> FloatArray:
        return self._project_at_zero(negative_gradient)

    def pool_within_groups(self, values: FloatArray) -> FloatArray:
        return values

    def expand_to_groups(self, mask: BoolArray) -> BoolArray:
        return mask

    def find_aligned_coef(self, coef: FloatArray, reference: FloatArray) -> BoolArray:
        return coef * reference > 0

    def compute_gap_terms(
        self,
        feature_indices: IndexArray,
        coef: FloatArray,
        negative_gradient: FloatArray,
        alphas: FloatArray,
        arrays: PenaltyArrays,
        y_squared_norms: FloatArray,
    ) -> GapTerms:
        terms = np.empty((len(GapTerms._fields), *coef.shape[:2]))
        coef = np.ascontiguousarray(coef)
        _fill_terms(
            feature_indices, coef, negative_gradient, alphas, arrays, y_squared_norms, terms
        )
        return GapTerms(*terms)

    def share_across_outputs(self, values: FloatArray) -> FloatArray:
        return values


@kernel
def _fill_terms(
    feature_indices: IndexArray,
    coef: FloatArray,
    negative_gradient: FloatArray,
    alphas: FloatArray,
    arrays: PenaltyArrays,
    y_squared_norms: FloatArray,
    out: FloatArray,
) -> None:
    dense_coef = np.empty(len(arrays.l1_weights))
    for j in range(len(dense_coef)):  # `np.zeros` would take longer to compile.
        dense_coef[j] = 0.0
    for i in range(len(coef)):
        for output in range(len(y_squared_norms)):
            for j in range(len(feature_indices)):
                dense_coef[feature_indices[j]] = coef[i, output, j]
            output_arrays = kernels.scale_roundoff(arrays, y_squared_norms[output])
            gradient = negative_gradient[i, output]
            terms = kernels.compute_gap_terms(dense_coef, gradient, alphas[i], output_arrays)
            for field in range(len(terms)):
                out[field, i, output] = terms[field]
