"""The screening scores that predict which features an alpha selects."""

import numpy as np

from spectre.penalties.base import Penalty
from spectre.penalties.kernels import PenaltyArrays
from spectre.runtime.jit import kernel
from spectre.runtime.types import FloatArray
from spectre.solver.acceleration import extrapolate_linearly

# A feature whose screening score exceeds this is added with the violators, which can save a round.
ADD_THRESHOLD = 0.9
# A support of groups grows faster along a path, so their working set may grow by this much more.
GROUP_GROWTH_FACTOR = 2


def compute_screening_margin(penalty: Penalty, output_count: int) -> float:
    """Return `1 / √d` for groups of about d coefficients, whose scores vary that much less."""
    return float(penalty.get_mean_group_size(output_count) ** -0.5)


@kernel
def compute_screening_scores(
    previous: FloatArray,
    current: FloatArray,
    factor: float,
    scale: float,
    alpha: float,
    arrays: PenaltyArrays,
) -> FloatArray:
    """Return the larger of the extrapolated and the scaled dual norm, over its L1 threshold."""
    scores = np.empty(len(current))
    for j in range(len(current)):
        norm = max(
            abs(extrapolate_linearly(previous[j], current[j], factor)), scale * abs(current[j])
        )
        roundoff = arrays.gradient_roundoff * arrays.column_norms[j]
        scores[j] = norm / (alpha * arrays.l1_weights[j] + roundoff + 1e-300)
    return scores
