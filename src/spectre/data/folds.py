"""Assignment of rows to the training and test sets of cross-validation folds."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from array_api_compat import is_torch_array

from spectre.data.row_groups import draw_group_fold_ids, validate_group_split, validate_groups
from spectre.inputs.arrays import to_real_array, validate_finite
from spectre.inputs.rows import ValidatedRows
from spectre.inputs.tensors import move_to_host, tensor_to_numpy
from spectre.runtime.distributed import Communicator
from spectre.runtime.types import FloatArray, IndexArray


@dataclass(frozen=True)
class Folds:
    """The row indices of each fold, and the weights of all rows."""

    test_indices: list[IndexArray]
    train_indices: list[IndexArray] | None
    """None if the test sets partition the rows, and each training set is the complement."""
    row_weights: FloatArray

    @classmethod
    def from_fold_ids(cls, fold_ids: IndexArray, fold_count: int, rows: ValidatedRows) -> Folds:
        """Build the partition in which row `i` is in the test set of fold `fold_ids[i]`."""
        order = fold_ids.astype(np.min_scalar_type(fold_count)).argsort(kind="stable")
        boundaries = np.bincount(fold_ids, minlength=fold_count).cumsum()[:-1]
        return cls(np.split(order, boundaries), None, rows.row_weights)

    def __len__(self) -> int:
        return len(self.test_indices)

    def compute_test_weights(self, fold: int) -> FloatArray:
        return self._compute_subset_weights(self.test_indices[fold])

    def compute_train_weights(self, fold: int) -> FloatArray:
        if self.train_indices is not None:
            return self._compute_subset_weights(self.train_indices[fold])
        weights = self.row_weights.copy()
        weights[self.test_indices[fold]] = 0.0
        return weights

    def _compute_subset_weights(self, row_indices: IndexArray) -> FloatArray:
        return self.row_weights * np.bincount(row_indices, minlength=len(self.row_weights))


def build_folds(
    folds: Any, seed: int, rows: ValidatedRows, communicator: Communicator, groups: Any
) -> Folds:
    """Build folds from a count, fold ids, (train, test) pairs or a scikit-learn splitter.

    With several ranks, the assignment equals that of their concatenated rows.
    """
    with communicator.synchronize_errors():
        groups = None if groups is None else validate_groups(groups, rows)
    if hasattr(folds, "split") and hasattr(folds, "get_n_splits"):
        target = rows.get_class_indices()
        if target is None:
            target = move_to_host(rows.metadata.restore_output_shape(rows.y))
        folds = iter(folds.split(rows.X, target, *[groups] * (groups is not None)))
    if _contains_index_pairs(folds):
        if communicator.rank_count > 1:
            raise ValueError(
                "A splitter or (train, test) pairs cannot index the rows of other ranks; "
                "pass folds as a count or as ids."
            )
        result = build_folds_from_splits(folds, rows)
    elif _is_count(folds):
        _validate_fold_count(fold_count := int(folds))
        if groups is None:
            fold_ids = _draw_fold_ids(fold_count, seed, rows, communicator)
        else:
            fold_ids = draw_group_fold_ids(fold_count, seed, groups, rows, communicator)
        return Folds.from_fold_ids(fold_ids, fold_count, rows)
    else:
        with communicator.synchronize_errors():
            labels = _validate_fold_labels(folds, len(rows.y))
            local_labels = np.unique(labels)
        labels_by_rank = communicator.gather_results(lambda: local_labels)
        all_labels = np.unique(np.concatenate([item for item in labels_by_rank if len(item)]))
        result = Folds.from_fold_ids(all_labels.searchsorted(labels), len(all_labels), rows)
    _validate_fold_count(len(result))
    if groups is not None:
        group_ids = np.unique(groups, return_inverse=True)
        with communicator.synchronize_errors():
            for fold in range(len(result)):
                weights = result.compute_train_weights(fold), result.compute_test_weights(fold)
                validate_group_split(*group_ids, fold, *weights)
    return result


def validate_stream_folds(folds: Any) -> int:
    """Return `folds` as a count, which is the only form that batches support."""
    if not _is_count(folds):
        raise ValueError(
            "With batches, folds must be a count: fold ids and splitters refer to row indices, "
            "and a loader may shuffle its rows."
        )
    _validate_fold_count(folds)
    return int(folds)


def validate_fold_weights(
    fold_weights: FloatArray, subset_name: str = "test", is_hashed: bool = False
) -> None:
    if not fold_weights.all():
        cause = (
            "no row hashes to it. Use fewer folds"
            if is_hashed
            else f"all of its {subset_name} rows have zero weight"
        )
        raise ValueError(f"Fold {fold_weights.argmin()} (counting from 0) has no weight: {cause}.")


def _is_count(folds: Any) -> bool:
    return isinstance(folds, Integral) and not isinstance(folds, bool)


def _contains_index_pairs(folds: Any) -> bool:
    if isinstance(folds, list | tuple) and folds:
        return isinstance(folds[0], list | tuple) or np.ndim(folds[0]) == 2
    return isinstance(folds, Iterator) or getattr(folds, "ndim", 0) == 3


def _validate_index_pair(
    fold: int, pair: Any, row_indices: IndexArray
) -> tuple[IndexArray, IndexArray]:
    """Return the training and test rows of `pair`, whose items index `row_indices`."""
    try:
        train, test = (
            item if isinstance(item, slice) else to_real_array("folds", item) for item in pair
        )
        train, test = row_indices[train], row_indices[test]
        if train.ndim != 1 or test.ndim != 1:
            raise ValueError("each must be one-dimensional")
    except (IndexError, TypeError, ValueError) as error:
        raise ValueError(
            f"folds[{fold}] must be a (train, test) pair of row indices or boolean masks "
            f"for {len(row_indices)} rows: {error}"
        ) from None
    return train, test


def _validate_fold_count(fold_count: int) -> None:
    if fold_count < 2:
        raise ValueError(f"Cross-validation needs at least 2 folds, but folds gives {fold_count}.")


def _draw_fold_ids(
    fold_count: int, seed: int, rows: ValidatedRows, communicator: Communicator
) -> IndexArray:
    """Assign this rank's rows to random folds of equal size, with equal shares of each class."""
    # Shuffle only the rows of positive weight, so that a zero weight equals removing the row.
    weights, class_indices = rows.row_weights, rows.get_class_indices()
    row_indices = np.flatnonzero(weights)
    class_counts = np.array([len(row_indices)])
    if class_indices is not None:
        class_indices = class_indices[row_indices]
        class_counts = np.bincount(class_indices, minlength=max(2, rows.y.shape[1]))
        row_indices = row_indices[class_indices.argsort(kind="stable")]
    counts = np.array(communicator.gather_results(lambda: class_counts))
    if fold_count > (row_count := counts.sum()):
        description = "rows" if weights.all() else "rows with weight"
        raise ValueError(f"There are more folds ({fold_count}) than {description} ({row_count}).")
    rng, assigned_count, local_ids = np.random.default_rng(seed), 0, []
    for rank_counts in counts.T:
        shuffled_ids = np.empty(count := rank_counts.sum(), np.int64)
        shuffled_ids[rng.permutation(count)] = (assigned_count + np.arange(count)) % fold_count
        start, assigned_count = rank_counts[: communicator.rank].sum(), assigned_count + count
        local_ids.append(shuffled_ids[start : start + rank_counts[communicator.rank]])
    fold_ids = np.arange(len(weights)) % fold_count
    fold_ids[row_indices] = np.concatenate(local_ids)
    return fold_ids


def _validate_fold_labels(folds: Any, row_count: int) -> Any:
    labels = np.asarray(tensor_to_numpy(folds) if is_torch_array(folds) else folds)
    if labels.ndim != 1:
        raise TypeError(
            "folds must be a count, one id for each row, a list of (train, test) pairs or a "
            f"splitter, not {folds!r}."
        )
    if len(labels) != row_count:
        raise ValueError(
            f"folds must have one id for each row: X has {row_count} rows, "
            f"but folds has {len(labels)}."
        )
    if labels.dtype.kind == "f":
        validate_finite("folds", labels)
    return labels


def build_folds_from_splits(splits: Iterable[Any], rows: ValidatedRows) -> Folds:
    """Build folds from (train, test) pairs of row indices or boolean masks."""
    weights = rows.row_weights
    all_indices = np.arange(len(weights))
    pairs = [_validate_index_pair(fold, pair, all_indices) for fold, pair in enumerate(splits)]
    if not pairs:
        raise ValueError("folds yields no (train, test) pair; an iterator can be read only once.")
    train_indices, test_indices = [train for train, _ in pairs], [test for _, test in pairs]
    for subset_name, subsets in (("test", test_indices), ("training", train_indices)):
        fold_weights = np.array([weights[indices].sum() for indices in subsets])
        validate_fold_weights(fold_weights, subset_name)

    def is_row_partition(subsets: Sequence[IndexArray]) -> bool:
        return np.array_equal(np.sort(np.concatenate(subsets)), all_indices)

    if len(pairs) > 1 and is_row_partition(test_indices) and all(map(is_row_partition, pairs)):
        return Folds(test_indices, None, weights)
    return Folds(test_indices, train_indices, weights)
