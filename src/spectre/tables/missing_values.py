"""The words and numbers that mark a missing value in a file."""

from collections.abc import Collection
from functools import lru_cache
from typing import Any

import numpy as np

from spectre.tables.columns import Column, TextColumn, build_text_column, normalize_text
from spectre.tables.dialect import Dialect
from spectre.tables.number_parser import parse_decimal

_SPREADSHEET_ERRORS = ("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!")
MISSING_WORDS = (
    *("", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "<NA>", "?", ".", "-", "--"),
    *_SPREADSHEET_ERRORS,
)


@lru_cache(1)  # All columns of a table have the same markers.
def _parse_markers(
    words: tuple[str, ...], decimal: str | None, thousands: str | None
) -> tuple[set[str], set[Any]]:
    """Return the case-folded words, and the values of those that are numbers."""
    dialect = Dialect(decimal=decimal, thousands=thousands)
    folded_words = {word.casefold() for word in (*MISSING_WORDS, *words)}
    numbers: set[Any] = {parse_decimal(word, dialect) for word in words} - {None}
    if any(word.lstrip("+-") in ("inf", "infinity") for word in folded_words):
        numbers |= {np.inf, -np.inf}
    return folded_words, numbers


def mark_missing(column: Any, dialect: Dialect, levels: Collection[str] = ()) -> Column:
    """Normalize text, and replace the markers of missing values unless they are among `levels`.

    A numeric column may have any floating-point type, in which a numeric marker is compared.
    """
    words, numbers = _parse_markers(
        tuple(dialect.missing or ()), dialect.decimal, dialect.thousands
    )
    if not isinstance(column, TextColumn):
        if numbers:
            column = np.where(np.isin(column, np.array([*numbers], column.dtype)), np.nan, column)
        return np.asarray(column, np.float64)

    if "+" in column.values:  # Beside it, a minus sign is a category too.
        levels = {*levels, "-", "--"}

    def normalize_value(value: str) -> str:
        word = value if value in levels else normalize_text(value)
        is_marker = word.casefold() in words or (
            numbers and parse_decimal(word, dialect) in numbers
        )
        return "" if is_marker and word not in levels else word

    return build_text_column(list(map(normalize_value, column.values)), column.codes)
