"""The encodings of one table column as features, and their serialized form."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from spectre.runtime.types import FloatArray, IndexArray
from spectre.tables.columns import Column, TextColumn, convert_booleans
from spectre.tables.dates import parse_dates, parse_durations
from spectre.tables.dialect import Dialect
from spectre.tables.number_parser import find_symbol, parse_decimal, parse_numbers


@dataclass(frozen=True)
class NumericFeature:
    """A number, or a date or duration in days. Missing values are imputed with `mean`."""

    column: str
    kind: str = "numeric"
    """One of "numeric", "date" and "duration"."""
    mean: float | None = None
    date_order: str | None = None
    """The order of day, month and year that was inferred from the training file."""
    symbol: str = ""
    """The currency symbol or percent sign of the numbers in the training file."""

    @property
    def feature_count(self) -> int:
        return 1

    @property
    def feature_names(self) -> list[str]:
        return [self.column]

    def parse_values(self, column: Column, dialect: Dialect) -> FloatArray:
        """Return the values of `column`, with NaN for those that are missing."""
        if self.kind == "date":
            return parse_dates(self.column, column, dialect.date_format, self.date_order)[0]
        if self.kind == "duration":
            return parse_durations(self.column, column)
        return parse_numbers(self.column, convert_booleans(column), dialect)

    def validate_symbol(self, column: Column, dialect: Dialect) -> None:
        """Raise ValueError if the numbers of `column` in a file may be in another unit."""
        symbols = {self.symbol, find_symbol(self.column, column)}
        if len(symbols) == 1 or ("" in symbols and "%" not in symbols):
            return
        if np.nan_to_num(self.parse_values(column, dialect)).any():  # Zero is the same in any unit.
            raise ValueError(
                f"The column {self.column!r} had {self.symbol or 'no symbol'} in the training "
                "data, so its numbers here may be in another unit. Write them in the same way."
            )

    def to_header(self) -> dict[str, Any]:
        header = {"column": self.column, "kind": self.kind, "mean": self.mean}
        header |= {"symbol": self.symbol} if self.symbol else {}
        return header | ({"date_order": self.date_order} if self.kind == "date" else {})


@dataclass(frozen=True)
class CategoricalFeature:
    """A one-hot encoding of `levels`, in which the level "" is the missing value."""

    column: str
    levels: list[str]
    match_numbers: bool = True
    """Whether 1 matches the level 1.0. It does not in a model of format 1."""

    @classmethod
    def from_column(cls, name: str, column: TextColumn, dialect: Dialect) -> Self:
        level_by_key: dict[str, str] = {}
        for level in sorted(set(map(_normalize_boolean, column.values))):
            level_by_key.setdefault(_strip_zero_fraction(level, dialect), level)
        return cls(name, list(level_by_key.values()))

    @property
    def feature_count(self) -> int:
        return len(self.levels)

    @property
    def feature_names(self) -> list[str]:
        return [f"{self.column}={level or '(missing)'}" for level in self.levels]

    def match_levels(
        self, column: TextColumn, dialect: Dialect, training_dialect: Dialect
    ) -> IndexArray:
        """Return each row's index in `levels`, or -1 for a value that matches none."""
        index_by_text = {level: index for index, level in enumerate(self.levels)}
        index_by_integer, index_by_number = {}, {}
        if self.match_numbers and not all(map(index_by_text.__contains__, column.values)):
            level_numbers = [parse_decimal(level, training_dialect) for level in self.levels]
            number_counts = Counter(level_numbers)
            for index, (level, number) in enumerate(zip(self.levels, level_numbers, strict=True)):
                index_by_integer[_strip_zero_fraction(level, training_dialect)] = index
                if number is not None and number_counts[number] == 1:
                    index_by_number[number] = index

        def match_value(value: str) -> int:
            if (index := index_by_text.get(_normalize_boolean(value))) is not None:
                return index
            if not self.match_numbers:  # Format 1 stored the level of 'a' without its quotes.
                return index_by_text.get(re.sub(r"^'(.*)'$", r"\1", value), -1)
            if (index := index_by_integer.get(_strip_zero_fraction(value, dialect))) is not None:
                return index
            number = parse_decimal(value, dialect)
            return -1 if number is None else index_by_number.get(number, -1)

        return np.array(list(map(match_value, column.values)), np.int64)[column.codes]

    def to_header(self) -> dict[str, Any]:
        return {
            "column": self.column,
            "kind": "categorical",
            "levels": self.levels,
            "match_numbers": self.match_numbers,
        }


type Feature = NumericFeature | CategoricalFeature


def load_feature(header: dict[str, Any]) -> Feature:
    column, kind = header["column"], header["kind"]
    if kind == "categorical":
        return CategoricalFeature(column, header["levels"], header["match_numbers"])
    if kind not in ("numeric", "date", "duration"):
        raise ValueError(f"The model's column {column!r} has the unknown kind {kind!r}.")
    return NumericFeature(
        column, kind, header["mean"], header.get("date_order"), header.get("symbol", "")
    )


def compute_mean(values: FloatArray, weights: FloatArray | None) -> float | None:
    """Return the weighted mean of the `values` that are not NaN, or None if all are."""
    if weights is None and len(values) and (total := (values - values[0]).sum()) == total:
        return float(values[0] + total / len(values))  # The common case, at a tenth of the cost.
    if (is_missing := np.isnan(values)).all():
        return None
    is_present: Any = ~is_missing if is_missing.any() else slice(None)
    present_weights = (
        None if weights is None or not weights[is_present].any() else weights[is_present]
    )
    # Shifting by one of the values keeps a constant column exactly constant.
    shift = values[is_missing.argmin()]
    return float(shift + np.average(values[is_present] - shift, weights=present_weights))


def _normalize_boolean(value: str) -> str:
    return value.lower() if value.lower() in ("true", "false") else value


def _strip_zero_fraction(value: str, dialect: Dialect) -> str:
    """Return 1 for 1.0. Other equal numbers, such as 1.1 and 1.10, may be distinct codes."""
    integer, _, fraction = value.partition(dialect.decimal or ".")
    return integer if set(fraction) == {"0"} and integer.removeprefix("-").isdigit() else value
