"""The option `groups`: rows that share an id stay together in folds and subsamples."""

from typing import Any

import numpy as np

from spectre.inputs.rows import ValidatedRows
from spectre.inputs.targets import Labels, to_labels
from spectre.runtime.distributed import GROUP_OPTIONS_HELP, Communicator
from spectre.runtime.types import FloatArray, IndexArray


def validate_groups(groups: Any, rows: ValidatedRows) -> Labels:
    try:
        labels = to_labels("groups", groups)
    except TypeError as error:
        raise TypeError(f"{error} {GROUP_OPTIONS_HELP}") from None
    if labels.shape not in ((len(rows.y),), (len(rows.y), 1)):
        raise ValueError(
            f"groups must have one id for each of the {len(rows.y)} rows of X, but has the shape "
            f"{labels.shape}. {GROUP_OPTIONS_HELP}"
        )
    return labels.ravel()


def draw_group_fold_ids(
    fold_count: int, seed: int, labels: Labels, rows: ValidatedRows, communicator: Communicator
) -> IndexArray:
    """Assign whole groups to random folds of similar size, with similar shares of each class."""
    is_used, class_indices = rows.row_weights > 0, rows.get_class_indices()
    class_indices = np.zeros(len(labels), np.int64) if class_indices is None else class_indices
    gathered = communicator.gather_results(lambda: (labels[is_used], class_indices[is_used]))
    all_labels = np.concatenate([item for item, _ in gathered if len(item)])
    all_classes = np.concatenate([item for _, item in gathered])
    distinct_labels, group_indices, sizes = np.unique(
        all_labels, return_inverse=True, return_counts=True
    )
    if len(distinct_labels) < fold_count:
        raise ValueError(
            f"There are more folds ({fold_count}) than groups ({len(distinct_labels)})."
        )
    rarity = np.bincount(all_classes).argsort(kind="stable").argsort()
    rarest_classes = np.full(len(distinct_labels), len(rarity))
    np.minimum.at(rarest_classes, group_indices, rarity[all_classes])
    order = np.lexsort(
        (np.random.default_rng(seed).random(len(distinct_labels)), -sizes, rarest_classes)
    )
    fold_by_group, start = np.empty(len(distinct_labels), np.int64), 0
    class_groups = np.split(order, np.flatnonzero(np.diff(rarest_classes[order])) + 1)
    for members in class_groups:
        # Each round reverses the direction, so that no fold always gets the largest group.
        rounds, positions = np.divmod(np.arange(len(members)), fold_count)
        positions = np.where(rounds % 2, fold_count - 1 - positions, positions)
        fold_by_group[members] = (start + positions) % fold_count
        start += len(members)
    return fold_by_group.take(distinct_labels.searchsorted(labels), mode="clip")


def validate_group_split(
    labels: Labels,
    group_indices: IndexArray,
    fold: int,
    train_weights: FloatArray,
    test_weights: FloatArray,
) -> None:
    """Raise ValueError if a group has both training and test rows in `fold`."""
    train, test = (np.bincount(group_indices, weights) for weights in (train_weights, test_weights))
    if len(shared := labels[(train > 0) & (test > 0)]):
        raise ValueError(
            f"Fold {fold} has both training and test rows of the group {shared.tolist()[0]!r}. "
            "With groups, pass folds as a count or as a splitter such as GroupKFold."
        )
