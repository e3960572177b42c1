"""Harrell's concordance index, of which the area under the ROC curve is a special case."""

import numpy as np

from spectre.runtime.jit import inner_kernel, kernel
from spectre.runtime.types import FloatArray, IndexArray

# The actions at one time, in their order. Times are visited from the last to the first.
_LEAVE, _ENTER_CENSORED, _COMPARE, _ENTER_EVENT = range(4)


def compute_concordance(
    intervals: FloatArray, events: FloatArray, weights: FloatArray, risks: FloatArray
) -> FloatArray:
    """Return the index (m,) of each row of `risks` (m, n), or 0.5 if no pair is comparable.

    An event is compared with the rows of its stratum that are at risk then and have no event at
    the same time. A pair has the product of its weights, and a tie in `risks` counts as half.
    """
    all_rows, event_rows = np.arange(len(events)), np.flatnonzero(events)
    rows = np.concatenate([all_rows, all_rows, event_rows])
    entries = np.where(events, _ENTER_EVENT, _ENTER_CENSORED)
    actions = np.concatenate(
        [np.full(len(events), _LEAVE), entries, np.full(len(event_rows), _COMPARE)]
    )
    times = intervals[rows, 1 * (actions != _LEAVE)]
    order = np.lexsort((actions, -times, intervals[rows, 2]))
    schedule = rows[order], actions[order], weights / weights.max()
    return np.array(
        [_count_pairs(*schedule, np.unique(risk, return_inverse=True)[1]) for risk in risks]
    )


def compute_auc(target: FloatArray, weights: FloatArray, scores: FloatArray) -> FloatArray:
    """Return the area (m,) for each row of `scores` (m, n), given proportions `target` (n,)."""
    # A positive is an event at the time at which every negative is censored.
    pair_weights = np.concatenate([weights * target, weights * (1 - target)])
    used = np.flatnonzero(pair_weights)
    intervals = np.tile([0.0, 1.0, 0.0], (len(used), 1))
    risks = scores.take(used % len(target), axis=1)
    return compute_concordance(
        intervals, (used < len(target)).astype(float), pair_weights[used], risks
    )


@inner_kernel
def _sum_below(tree: FloatArray, rank: int) -> float:
    total = 0.0
    while rank > 0:
        total, rank = total + tree[rank], rank & (rank - 1)
    return total


@kernel
def _count_pairs(
    rows: IndexArray, actions: IndexArray, weights: FloatArray, ranks: IndexArray
) -> float:
    """Run the `actions` on a Fenwick tree of the weight at risk at each rank."""
    tree, concordant, comparable, at_risk_count = np.zeros(len(ranks) + 1), 0.0, 0.0, 0
    for i in range(len(rows)):
        rank, weight = ranks[rows[i]], weights[rows[i]]
        if actions[i] != _COMPARE:
            sign, node = -1 if actions[i] == _LEAVE else 1, rank + 1
            at_risk_count += sign
            while node < len(tree):
                tree[node] += sign * weight
                node += node & -node
        elif at_risk_count:
            concordant += weight * (_sum_below(tree, rank) + _sum_below(tree, rank + 1)) / 2
            comparable += weight * _sum_below(tree, len(ranks))
    return concordant / comparable if comparable > 0.0 else 0.5
