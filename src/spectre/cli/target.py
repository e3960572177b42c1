"""The columns of a table that are not features: the target, weights, offset and survival data."""

import warnings
from argparse import Namespace
from dataclasses import dataclass
from typing import Any

import numpy as np

from spectre.cli.column_parser import parse_feature
from spectre.cli.identifiers import is_identifier_column
from spectre.cli.table import Table
from spectre.inputs.options import Settings
from spectre.runtime.types import BoolArray, FloatArray, IndexArray
from spectre.tables.columns import (
    Column,
    TextColumn,
    convert_booleans,
    get_missing_mask,
    select_rows,
)
from spectre.tables.dates import detect_temporal_kind
from spectre.tables.dialect import Dialect
from spectre.tables.features import CategoricalFeature
from spectre.tables.number_parser import is_numeric_column, parse_numbers

_COLUMN_FLAGS = ("target", "weights", "offset", "event", "start", "strata", "groups", "time")


@dataclass(frozen=True)
class Target:
    """The values of the rows that have a target."""

    name: str
    y: Any
    has_target: BoolArray
    """A mask over all rows of the table."""
    options: dict[str, Any]
    """The options of `spectre.fit` that describe the family and the rows."""
    offset_column: str | None
    split_options: dict[str, Any]
    """`folds` and `groups` for `cross_validate`."""


def extract_target(table: Table, arguments: Namespace, dialect: Dialect) -> Target:
    """Remove the columns that `_COLUMN_FLAGS` name from `table`, and parse them."""
    names: dict[str, str] = {}
    for flag in _COLUMN_FLAGS:
        if (name := getattr(arguments, flag)) is None:
            continue
        role = {"target": "target", "weights": "weight column"}.get(flag, f"{flag} column")
        name = table.resolve_name(name, role)
        for other_flag in (key for key, value in names.items() if value == name):
            raise ValueError(f"The column {name!r} cannot be both the {other_flag} and the {flag}.")
        names[flag] = name
    columns = {flag: table[name] for flag, name in names.items()}
    kept_names = set(map(table.resolve_name, arguments.keep))
    for flag, name in names.items():
        if flag not in ("groups", "time") or name not in kept_names:
            del table[name]
    name, family = names["target"], arguments.family or ("cox" if "event" in names else None)
    if family == "cox" and "event" not in names:
        raise ValueError("--family cox needs --event, the column that marks the observed events.")
    for flag in ("event", "start", "strata"):
        if flag in names and family != "cox":
            raise ValueError(
                f"--{flag} belongs to a Cox model, which needs --event and no other --family."
            )
    is_categorical = name in map(str.strip, arguments.categorical)
    y, has_target, family = _parse_target(name, columns["target"], family, is_categorical, dialect)

    def parse_column(
        flag: str, is_valid: Any = np.isfinite, problem: str = "missing"
    ) -> FloatArray:
        column = convert_booleans(columns[flag]) if flag == "event" else columns[flag]
        values = parse_numbers(names[flag], column, dialect)
        subject = f"The {flag.removesuffix('s')} {names[flag]!r}"
        _reject_rows(has_target & ~is_valid(values), f"{subject} is {problem}")
        return values[has_target]

    options = {"family": family, "tweedie_power": arguments.tweedie_power, "ties": arguments.ties}
    loss = Settings.from_options(options).create_family()
    if not loss.is_classification:
        is_invalid = has_target.copy()
        is_invalid[has_target] = ~loss.is_valid_target(y) & ("start" not in names)
        requirement = f"must be {loss.target_requirement} for --family {family}, but is not"
        _reject_rows(is_invalid, f"The target {name!r} {requirement}")
    if "weights" in names:
        options["weights"] = parse_column(
            "weights", lambda values: values >= 0, "missing or negative"
        )
    if "offset" in names:
        options["offset"] = parse_column("offset")
    split_options: dict[str, Any] = {"folds": arguments.folds}
    for flag, subject, destination in (
        ("strata", "stratum", options),
        ("groups", "group", split_options),
    ):
        if flag in names:
            is_missing = has_target & get_missing_mask(columns[flag])
            _reject_rows(is_missing, f"The {subject} {names[flag]!r} is missing")
            column = select_rows(columns[flag], has_target)
            destination[flag] = _convert_labels(names[flag], column, dialect)
    if "time" in names:
        columns["time"] = parse_feature(names["time"], columns["time"], dialect)[0]
        split_options["folds"] = _build_ordered_folds(parse_column("time"), arguments.folds)
    if "event" in names:
        stop_times = np.full(len(has_target), np.nan)
        stop_times[has_target], times = y, [y]
        if "start" in names:
            times.insert(
                0,
                parse_column(
                    "start", lambda values: values < stop_times, "missing or not before the target"
                ),
            )
        y = np.column_stack(
            [*times, parse_column("event", lambda values: np.isin(values, (0, 1)), "not 0 or 1")]
        )
    return Target(name, y, has_target, options, names.get("offset"), split_options)


def _build_ordered_folds(times: FloatArray, fold_count: int) -> list[tuple[IndexArray, IndexArray]]:
    """Divide the rows into `fold_count + 1` periods, and train on those before each test one."""
    distinct_times, counts = np.unique(times, return_counts=True)
    if not 2 <= fold_count < len(distinct_times):
        raise ValueError(
            f"With --time, --folds must be at least 2 and below the {len(distinct_times)} distinct "
            f"times, not {fold_count}."
        )
    ranks = np.arange(1, fold_count + 1)
    starts = counts.cumsum().searchsorted(len(times) * ranks / (fold_count + 1)) + 1
    # Every period has at least one time, however many rows share another.
    shifts = np.maximum.accumulate(starts - ranks).clip(max=len(distinct_times) - 1 - fold_count)
    periods = distinct_times[ranks + shifts].searchsorted(times, "right")
    return [(np.flatnonzero(periods < rank), np.flatnonzero(periods == rank)) for rank in ranks]


def _reject_rows(is_invalid: BoolArray, problem: str) -> None:
    if is_invalid.any():
        raise ValueError(f"{problem} in data row {is_invalid.argmax() + 1}.")


def _convert_labels(name: str, column: Column, dialect: Dialect) -> Any:
    """Return the labels of a column without missing values. Whole numbers become integers."""
    if isinstance(column, TextColumn):
        feature = CategoricalFeature.from_column(name, column, dialect)
        return np.array(feature.levels)[feature.match_levels(column, dialect, dialect)]
    is_whole = not (column % 1).any() and np.abs(column).max() < 2**53
    return column.astype(np.int64) if is_whole else column


def _parse_target(
    name: str, column: Column, family: str | None, is_categorical: bool, dialect: Dialect
) -> tuple[Any, BoolArray, str]:
    """Return the values that are present, their row mask, and the family."""
    may_be_labels = family in (None, "binomial", "multinomial")
    is_text = may_be_labels and (is_categorical or not is_numeric_column(column))
    if not (is_text and isinstance(column, TextColumn)) or (
        family is None and detect_temporal_kind(column, dialect.date_format)
    ):
        column = parse_numbers(name, column, dialect)
    if not (has_target := ~get_missing_mask(column)).any():
        raise ValueError(f"No row has a value in the target column {name!r}.")
    column = select_rows(column, has_target)
    if isinstance(column, TextColumn) or (family and may_be_labels):
        labels = _convert_labels(name, column, dialect)
        class_count = len(np.unique(labels))
        if family is None and class_count > 2 and is_identifier_column(name, column, len(labels)):
            raise ValueError(
                f"The target {name!r} is text with {class_count:,} different values in "
                f"{len(labels):,} rows, which are too many for classes. Check --target."
            )
        return labels, has_target, family or ("multinomial" if class_count > 2 else "binomial")
    if family is None and np.isin(column, (0, 1)).all():
        warnings.warn(
            f"The target {name!r} is all 0 and 1, and is fitted by least squares. For logistic "
            "regression, pass --family binomial.",
            stacklevel=1,
        )
    return column, has_target, family or "gaussian"
