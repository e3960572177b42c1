"""The n × n Gram matrix of all rows, from which that of each fold follows in O(n²)."""

from dataclasses import dataclass

import numpy as np

from spectre.runtime.types import FloatArray


@dataclass(frozen=True)
class RowGram:
    """`A Aᵀ` for `A = Z * scales`, where `Z` has the rows' `sqrt_weights` and may be centered."""

    matrix: FloatArray
    scales: FloatArray
    sqrt_weights: FloatArray
    is_centered: bool

    def apply_weights(self, sqrt_weights: FloatArray) -> FloatArray:
        """Return the matrix under other weights, which are zero wherever its own are."""
        ratios = sqrt_weights / np.where(self.sqrt_weights > 0, self.sqrt_weights, 1.0)
        gram: FloatArray = self.matrix * ratios * ratios[:, None]
        if self.is_centered:  # Centering projects out `sqrt_weights`, which has norm 1.
            product = gram @ sqrt_weights
            product -= 0.5 * (product @ sqrt_weights) * sqrt_weights
            gram -= np.outer(product, sqrt_weights)
            gram -= np.outer(sqrt_weights, product)
        return gram
