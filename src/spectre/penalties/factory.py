"""The penalty that a set of options describes."""

from typing import NamedTuple

import numpy as np

from spectre.penalties.base import Penalty
from spectre.penalties.bounds import expand_bounds
from spectre.penalties.elastic_net import ElasticNetPenalty
from spectre.penalties.sparse_group import SparseGroupPenalty
from spectre.runtime.types import FloatArray, IndexArray


class Grouping(NamedTuple):
    """The groups whose norms a penalty takes."""

    labels: IndexArray | None
    """(p,): the index of each feature's group, or None if each feature is alone."""
    within_group_ratio: float
    is_joint: bool

    @property
    def is_separable(self) -> bool:
        """Whether the penalty is the elastic net."""
        has_single_features = self.labels is None or self.labels.max() + 1 == len(self.labels)
        return self.within_group_ratio == 1 or (has_single_features and not self.is_joint)


def create_penalty(
    l1_ratio: float,
    penalty_factor: FloatArray,
    feature_std: FloatArray | None,
    bounds: FloatArray,
    grouping: Grouping,
) -> Penalty:
    """Return the penalty as if each feature were divided by `feature_std`, if that is given.

    A feature is excluded if its `penalty_factor` is infinite or its `feature_std` is zero.
    """
    is_excluded = np.isinf(penalty_factor)
    if feature_std is not None:
        is_excluded |= feature_std == 0
    if is_excluded.any():
        bounds = np.where(is_excluded[:, None], 0.0, expand_bounds(bounds, len(is_excluded)))
        penalty_factor = np.where(is_excluded, 1.0, penalty_factor)
    l1_weights, l2_weights = l1_ratio * penalty_factor, (1.0 - l1_ratio) * penalty_factor
    scales = None if feature_std is None else np.where(is_excluded, 1.0, feature_std)
    if scales is not None:
        l1_weights, l2_weights = l1_weights * scales, l2_weights * scales**2
    # Without an L1 term the groups have no effect, and the outputs can be solved separately.
    if l1_ratio == 0 or grouping.is_separable:
        return ElasticNetPenalty(l1_weights, l2_weights, bounds)
    indices = np.arange(len(l1_weights))
    labels = indices if grouping.labels is None else grouping.labels
    return SparseGroupPenalty(
        l1_weights,
        l2_weights,
        bounds,
        np.where(penalty_factor > 0, labels, indices + len(indices)),
        np.ones(len(indices)) if scales is None else scales,
        np.sqrt(np.bincount(labels))[labels],
        *grouping[1:],
    )
