"""The encoding of a table as a feature matrix, learned in training and saved with the fit."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import scipy.sparse

from spectre.runtime.memory import check_memory
from spectre.runtime.types import IndexArray
from spectre.tables.columns import Column, TextColumn, get_missing_mask
from spectre.tables.dialect import Dialect
from spectre.tables.features import CategoricalFeature, Feature, load_feature

# The matrix is sparse if it exceeds both this size and this ratio of features to table columns.
_MAX_DENSE_SIZE = 2**22
_SPARSE_RATIO = 8


@dataclass
class EncodingCounts:
    """The number of missing values and of unseen categories in each column."""

    missing: Counter[str] = field(default_factory=Counter)
    unseen: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class Encoding:
    """The mapping from the columns of a table to the features of a model."""

    target: str
    """The target column of a command-line model, and empty for a model from Python."""
    features: list[Feature]
    identifiers: list[str]
    training_columns: list[str] | None
    """Every column of the training file; None for a model of format 1."""
    dialect: Dialect
    """The flags with which the training file was read."""
    offset_column: str | None = None

    def __post_init__(self) -> None:
        name_counts = Counter(self.feature_names)
        if duplicates := [name for name, count in name_counts.items() if count > 1]:
            raise ValueError(f"Two features would be named {duplicates[0]!r}; rename a column.")

    @classmethod
    def from_features(cls, features: list[Feature]) -> Self:
        """Return the encoding of a table in Python, which no file was read for."""
        return cls("", features, [], [feature.column for feature in features], Dialect())

    @classmethod
    def from_header(cls, header: dict[str, Any]) -> Self:
        return cls(
            target=header["target"],
            features=list(map(load_feature, header["features"])),
            identifiers=header["identifiers"],
            training_columns=header["training_columns"],
            dialect=Dialect.from_options(header["read_options"]),
            offset_column=header.get("offset_column"),
        )

    def to_header(self) -> dict[str, Any]:
        return {
            "target": self.target,
            "features": [feature.to_header() for feature in self.features],
            "identifiers": self.identifiers,
            "training_columns": self.training_columns,
            "read_options": self.dialect.to_options(),
            "offset_column": self.offset_column,
        }

    @property
    def is_format_1(self) -> bool:
        return self.training_columns is None

    @cached_property
    def feature_names(self) -> list[str]:
        return [name for feature in self.features for name in feature.feature_names]

    @property
    def feature_columns(self) -> list[str]:
        """The column that each of `feature_names` comes from."""
        return [feature.column for feature in self.features for _ in range(feature.feature_count)]

    def expand_columns(self, values: dict[str, float]) -> dict[str, float]:
        """Replace the name of a categorical column by those of its features that have no value."""
        expanded = dict(values)
        for feature in self.features:
            if feature.column in values and isinstance(feature, CategoricalFeature):
                shared_value = expanded.pop(feature.column)
                expanded = dict.fromkeys(feature.feature_names, shared_value) | expanded
        return expanded

    def select_used_columns(self, feature_indices: IndexArray) -> tuple[Self, IndexArray]:
        """Return the encoding of the columns with any of `feature_indices`, and its indices."""
        counts = [feature.feature_count for feature in self.features]
        column_indices = np.repeat(np.arange(len(self.features)), counts)
        used_columns = np.unique(column_indices[feature_indices])
        features = [self.features[index] for index in used_columns.tolist()]
        is_used = np.isin(column_indices, used_columns)
        return replace(self, features=features), np.flatnonzero(is_used)

    def build_matrix(
        self, table: dict[str, Column], dialect: Dialect, row_count: int
    ) -> tuple[Any, EncodingCounts]:
        """Build `X` from parsed columns, and remove them from `table` to free memory.

        The column of a categorical feature must be text, and any other column numeric.
        """
        feature_count, column_count = len(self.feature_names), len(self.features)
        is_sparse = (
            row_count * feature_count > _MAX_DENSE_SIZE
            and feature_count > _SPARSE_RATIO * column_count
        )
        byte_count = 8.0 * row_count * (4 * column_count if is_sparse else feature_count)
        check_memory(byte_count, "The feature matrix", "Use fewer columns or rows.")
        values = np.zeros((row_count, 0 if is_sparse else feature_count), order="F")
        blocks, all_rows = [], np.arange(row_count)
        counts, first_index = EncodingCounts(), 0
        for feature in self.features:
            name = feature.column
            column: Any = table.pop(name)
            is_missing = get_missing_mask(column)
            counts.missing[name] = int(np.count_nonzero(is_missing))
            entries: Any = column
            codes: Any = 0
            if isinstance(feature, CategoricalFeature):
                codes = feature.match_levels(column, dialect, self.dialect)
                entries, codes = codes >= 0, np.maximum(codes, 0)
                counts.unseen[name] = int(np.count_nonzero(~entries & ~is_missing))
            elif counts.missing[name]:
                if feature.mean is None:
                    raise ValueError(
                        f"The column {name!r} has a missing value in data row "
                        f"{is_missing.argmax() + 1} (index {is_missing.argmax()}). Fill it, or fit "
                        'the model with missing="mean" to use the mean of the training data.'
                    )
                entries = np.where(is_missing, feature.mean, column)
            if is_sparse:
                rows = entries.nonzero()[0]
                indices = rows, np.broadcast_to(codes, row_count)[rows]
                shape = row_count, feature.feature_count
                blocks.append(scipy.sparse.csc_array((1.0 * entries[rows], indices), shape))
            else:
                values[
                    all_rows if isinstance(column, TextColumn) else slice(None), first_index + codes
                ] = entries
            first_index += feature.feature_count
        return scipy.sparse.hstack(blocks, "csc") if is_sparse else values, counts
