"""The option `feature_groups`: its forms, and the group of each feature that they give."""

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from itertools import starmap
from typing import Any, Self

import numpy as np

from spectre.inputs import scalars
from spectre.runtime.distributed import GROUP_OPTIONS_HELP
from spectre.runtime.types import FloatArray, IndexArray
from spectre.tables.encoding import Encoding
from spectre.tables.frames import FeatureNames

type Label = str | int | float
BY_COLUMN = "columns"

_FORMS = (
    "feature_groups must be a list with one label for each feature, a dict from each label to "
    f"its column names, or {BY_COLUMN!r}"
)


@dataclass(frozen=True, eq=False)
class FeatureGroups:
    labels: tuple[Label, ...]
    """Those of the G groups, in the order of their first features."""
    indices: IndexArray
    """(p,): the index in `labels` of each feature's group."""

    @classmethod
    def from_labels(cls, labels: Iterable[Label]) -> Self:
        """Return the groups of one label for each feature."""
        index_by_label: dict[Label, int] = {}
        indices = [index_by_label.setdefault(label, len(index_by_label)) for label in labels]
        return cls(tuple(index_by_label), np.array(indices, np.int64))

    def to_labels(self) -> list[Label]:
        return self.get_labels(self.indices)

    def get_labels(self, group_indices: IndexArray) -> list[Label]:
        return [self.labels[index] for index in group_indices.tolist()]

    def find_groups(self, feature_indices: IndexArray) -> IndexArray:
        """Return the sorted indices of the groups that contain any of `feature_indices`."""
        return np.unique(self.indices[feature_indices])

    def validate_constant(self, name: str, values: FloatArray) -> None:
        """Raise ValueError unless the option `name` (p,) has one value in each group."""
        expected = values[np.unique(self.indices, return_index=True)[1]][self.indices]
        if (differs := values != expected).any():
            index = differs.argmax()
            raise ValueError(
                f"{name} must be the same within a group, but the group "
                f"{self.labels[self.indices[index]]!r} has {expected[index]} and {values[index]}."
            )


type GroupSpec = FeatureGroups | dict[Label, list[str]] | str


def validate_feature_groups(name: str, value: Any) -> GroupSpec:
    """Return `value` in a form that `resolve_feature_groups` accepts."""
    if isinstance(value, FeatureGroups) or (isinstance(value, str) and value == BY_COLUMN):
        return value
    if isinstance(value, Mapping):
        return {_validate_label(label): _validate_columns(label, value[label]) for label in value}
    if isinstance(value, str):
        raise ValueError(f"{_FORMS}, not {value!r}.")
    if isinstance(value, Set) or not isinstance(value, Iterable) or getattr(value, "ndim", 1) != 1:
        raise TypeError(f"{_FORMS}, not {value!r}.")
    labels = _to_list(value)
    if not set(map(type, labels)) <= {str, int}:
        labels = list(map(_validate_label, labels))
    keys = list(value.keys()) if hasattr(value, "keys") else None
    if keys is None or keys == list(range(len(keys))):
        return FeatureGroups.from_labels(labels)
    columns_by_label: dict[Label, list[str]] = {}  # A Series with names is matched by name.
    for key, label in zip(keys, labels, strict=True):
        columns_by_label.setdefault(label, []).append(str(key))
    return columns_by_label


def _to_list(values: Any) -> list[Any]:
    return values.tolist() if hasattr(values, "tolist") else list(values)


def _validate_label(label: Any) -> Label:
    label = label.item() if isinstance(label, np.generic) else label
    if isinstance(label, str):
        return str(label)
    if not isinstance(label, int | float):
        error_type = TypeError if isinstance(label, Iterable) else ValueError
        raise error_type(f"{_FORMS}. A label must be text or a number, not {label!r}.")
    if not np.isfinite(float(label)):
        raise ValueError(f"feature_groups has the label {label}. Give each feature a finite label.")
    return label if isinstance(label, int) else float(label)


def _validate_columns(label: Any, columns: Any) -> list[str]:
    is_single = isinstance(columns, str) or not isinstance(columns, Iterable)
    names = [str(column) for column in ([columns] if is_single else _to_list(columns))]
    if not names:
        raise ValueError(f"The group {label!r} of feature_groups has no columns.")
    return sorted(names)


def resolve_feature_groups(
    spec: GroupSpec, feature_count: int, names: FeatureNames | None, encoding: Encoding | None
) -> FeatureGroups:
    """Return the groups of `feature_count` features, which a table's `encoding` may have made."""
    if isinstance(spec, FeatureGroups):
        if len(spec.indices) != feature_count:
            raise ValueError(_explain_length(spec, feature_count, encoding))
        return spec
    if isinstance(spec, dict):
        return _resolve_names(spec, feature_count, names, encoding)
    if names is None:
        raise ValueError(
            f"feature_groups={BY_COLUMN!r} needs a table, whose categorical columns it groups. "
            "Otherwise pass one label for each feature."
        )
    return FeatureGroups.from_labels(encoding.feature_columns if encoding else names)


def _explain_length(groups: FeatureGroups, feature_count: int, encoding: Encoding | None) -> str:
    label_count = len(groups.indices)
    message = f"feature_groups has {label_count} labels, but X has {feature_count} features"
    if label_count > feature_count:
        label = groups.labels[groups.indices[feature_count]]
        message += f": the first label without a feature is of the group {label!r}."
    elif label_count:
        message += f": the labels end with the group {groups.labels[groups.indices[-1]]!r}."
    else:
        message += "."
    if encoding and len(encoding.features) != feature_count:
        return (
            f"{message} A categorical column becomes one feature for each value, so pass a dict "
            f"from each label to its column names, or {BY_COLUMN!r}."
        )
    return f"{message} {GROUP_OPTIONS_HELP}"


def _resolve_names(
    columns_by_label: dict[Label, list[str]],
    feature_count: int,
    names: FeatureNames | None,
    encoding: Encoding | None,
) -> FeatureGroups:
    """A name is that of a column or of a feature, or else an index. Others are alone."""
    keys = names or [str(index) for index in range(feature_count)]
    indices_by_key = {key: [index] for index, key in enumerate(keys)}
    for index, column in enumerate(encoding.feature_columns if encoding else ()):
        if column != keys[index]:
            indices_by_key.setdefault(column, []).append(index)
    label_by_index: dict[int, Label] = {}
    for label, columns in columns_by_label.items():
        for column in columns:
            if names is None and column not in indices_by_key:
                raise ValueError(
                    f"The group {label!r} of feature_groups has the column {column!r}, but X is "
                    f"not a table, and its indices are 0 to {feature_count - 1}."
                )
            if column not in indices_by_key:
                subject = f"column in the group {label!r} of feature_groups"
                scalars.validate_choice(subject, column, indices_by_key)
            for index in indices_by_key[column]:
                if label_by_index.setdefault(index, label) != label:
                    raise ValueError(
                        f"The column {column!r} is in two groups of feature_groups, "
                        f"{label_by_index[index]!r} and {label!r}. Groups must not overlap."
                    )
    labels: list[Label] = list(names or (f"x{index}" for index in range(feature_count)))
    for index, label in enumerate(labels):
        if index not in label_by_index and label in columns_by_label:
            raise ValueError(
                f"The group {label!r} of feature_groups has the name of a column that is in no "
                "group. Add that column to the group, or rename the group."
            )
    return FeatureGroups.from_labels(starmap(label_by_index.get, enumerate(labels)))
