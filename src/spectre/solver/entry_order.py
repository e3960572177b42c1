"""The order in which features, or their groups, enter a path."""

import numpy as np

from spectre.runtime.types import FloatArray, IndexArray
from spectre.solver.problem import PenalizedProblem

# Features that enter within this relative distance in alpha are tied.
TIE_TOLERANCE = 1e-7
# The grid interval in which the last features enter is split into this many, to order them.
_SUBDIVISION_COUNT = 64
# A larger gap could hide a feature that has only just entered.
_MAX_TOL = 1e-12


def find_first_entries(
    problem: PenalizedProblem, labels: IndexArray, alphas: FloatArray, count: int, tol: float
) -> IndexArray:
    """Return the first `count` penalized groups, or fewer, to enter on decreasing `alphas`.

    `labels` (p,) has the group of each feature.
    """
    groups, alpha_indices = _sort_by_entry(problem, labels, alphas, min(tol, _MAX_TOL))
    if len(groups) <= count:
        return groups
    index = alpha_indices[count]
    if index == 0 or index > alpha_indices[count - 1]:
        return groups[:count]
    upper_alpha, lower_alpha = alphas[index - 1 : index + 1]
    if not 0.0 < lower_alpha < (1.0 - TIE_TOLERANCE) * upper_alpha:
        return groups[:count]
    # Too many enter in one interval. They are few, so a finer grid on only those costs little.
    earlier, tied = groups[alpha_indices < index], groups[alpha_indices == index]
    is_in_subset = np.isin(labels, groups[alpha_indices <= index]) & problem.penalty.is_allowed
    is_in_subset[problem.penalty.unpenalized_indices] = True
    subproblem, subset = problem.restrict_features(is_in_subset.nonzero()[0], _SUBDIVISION_COUNT)
    subdivision = np.linspace(upper_alpha, lower_alpha, _SUBDIVISION_COUNT)
    fine_alphas = np.concatenate([alphas[: index - 1], subdivision])
    order = find_first_entries(subproblem, labels[subset], fine_alphas, count, tol)
    return np.array(list(dict.fromkeys([*earlier, *order, *tied]))[:count])


def _sort_by_entry(
    problem: PenalizedProblem, labels: IndexArray, alphas: FloatArray, tol: float
) -> tuple[IndexArray, IndexArray]:
    """Return the penalized groups in their order of entry, and the alpha index of each entry."""
    l1_weights, l2_weights = problem.penalty.l1_weights, problem.penalty.l2_weights
    entries = []
    for block in problem.solve_path(alphas, tol, False):
        magnitudes = np.abs(block.coef).max(axis=1)
        positions = np.flatnonzero(magnitudes.any(axis=0) & (l1_weights[block.feature_indices] > 0))
        features, offsets = (
            block.feature_indices[positions],
            (magnitudes[:, positions] > 0).argmax(0),
        )
        alpha_indices = block.first_alpha_index + offsets
        # Within one interval, a coefficient that has grown further has entered earlier.
        curvatures = problem.curvature * problem.model.statistics.x_squared_norms[features]
        curvatures += alphas[alpha_indices] * l2_weights[features]
        growth = magnitudes[offsets, positions] * curvatures / l1_weights[features]
        entries.append((labels[features], alpha_indices, growth))
    groups, alpha_indices, growth = map(np.concatenate, zip(*entries, strict=True))
    order = np.lexsort((-growth, alpha_indices))
    order = order[np.sort(np.unique(groups[order], return_index=True)[1])]
    return groups[order], alpha_indices[order]
