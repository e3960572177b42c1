"""The choice of an encoding for each column of a training file."""

import unicodedata
import warnings

from spectre.cli.identifiers import has_identifier_name
from spectre.tables.columns import Column, TextColumn
from spectre.tables.dates import detect_temporal_kind, parse_dates, parse_durations
from spectre.tables.dialect import Dialect
from spectre.tables.features import NumericFeature
from spectre.tables.number_parser import (
    find_symbol,
    is_code_column,
    is_numeric_column,
    parse_decimal,
    parse_numbers,
)


def parse_feature(name: str, column: Column, dialect: Dialect) -> tuple[Column, NumericFeature]:
    """Convert numbers, dates and durations to floats. Return the column and, if so, its feature."""
    kind = detect_temporal_kind(column, dialect.date_format)
    if kind == "date":
        days, date_order = parse_dates(name, column, dialect.date_format)
        return days, NumericFeature(name, kind, date_order=date_order)
    if kind == "duration":
        return parse_durations(name, column), NumericFeature(name, kind)
    if isinstance(column, TextColumn) and (
        not is_numeric_column(column) or is_code_column(column, has_identifier_name(name))
    ):
        return column, NumericFeature(name)
    symbol = find_symbol(name, column)
    return parse_numbers(name, column, dialect), NumericFeature(name, symbol=symbol)


def warn_on_similar_levels(name: str, levels: list[str], dialect: Dialect) -> None:
    """Warn about similar levels. They are not merged: case matters in the genotypes Aa and AA."""
    first_by_key: dict[object, str] = {}
    for level in levels:
        key: object = parse_decimal(level, dialect)
        if key is None:
            key = unicodedata.normalize("NFKC", level).casefold().rstrip(".")
        if (similar := first_by_key.setdefault(key, level)) != level:
            warnings.warn(
                f"In the column {name!r}, {similar!r} and {level!r} are treated as two categories.",
                stacklevel=1,
            )
            return
