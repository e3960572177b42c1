"""Parsing of numeric columns that were read as text. Ambiguous values are rejected."""

import re
import shlex
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from decimal import Context, Decimal
from typing import Any

import numpy as np

from spectre.runtime.types import FloatArray
from spectre.tables.columns import Column, TextColumn
from spectre.tables.dialect import NUMBER_FORMATS, Dialect, NumberFormat

# Missing values in a numeric column only. In a text column, they may be valid categories.
NUMERIC_MISSING_WORDS = {"", "none", "missing"}
# A number with any separators, signs and currency symbols. The group captures a trailing unit.
_NUMBER_LIKE = re.compile(
    r"[-+−–(<>~'=\s$€£¥]*[.,]?\d[\d.,'’_\s]*(?:[eE][-+]?\d+)?[-+)%$€£¥\s]*([^\d]*)"
)
_FLOAT_LITERAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
# A currency symbol before or after a number, or a percent sign after it.
_SYMBOL = re.compile(r"^([-+−]?)([$€£¥₹])\s*|\s*([$€£¥₹%])$")
_CODE = re.compile(r"[^\W\d_].*\d")
# Text in this fraction of the rows is part of a column's values, and no typing error.
_MIN_CODE_FRACTION = 0.1


def is_numeric_column(column: Column) -> bool:
    """Return whether `column` should be parsed as numbers rather than categories.

    Text qualifies if at least half of its rows or of its distinct values resemble numbers, or if
    90% of its distinct values resemble numbers with the same unit.
    """
    if not isinstance(column, TextColumn):
        return True
    code_counts = np.bincount(column.codes, minlength=len(column.values)).tolist()
    row_counts = {
        value: count
        for value, count in zip(column.values, code_counts, strict=True)
        if value.casefold() not in NUMERIC_MISSING_WORDS
    }
    unit_counts, unitless_row_count = Counter[str](), 0
    for value, count in row_counts.items():
        if match := _NUMBER_LIKE.fullmatch(value):
            unit_counts[match[1]] += 1
            unitless_row_count += 0 if match[1] else count
    value_count, row_count = len(row_counts), sum(row_counts.values())
    unitless_count = unit_counts[""]
    if unitless_count and (
        2 * unitless_count >= value_count or 2 * unitless_row_count >= row_count
    ):
        return True
    return value_count > 2 and max(unit_counts.values(), default=0) >= 0.9 * value_count


def is_code_column(column: TextColumn, has_identifier_name: bool) -> bool:
    """Return whether `column` mixes whole numbers with codes such as K 71, and so is text."""
    indices = [index for index, value in enumerate(column.values) if value and not value.isdigit()]
    words = [column.values[index] for index in indices]
    if any(map(_FLOAT_LITERAL.fullmatch, words)):
        return False
    is_frequent = np.isin(column.codes, indices).mean() >= _MIN_CODE_FRACTION
    code_count = sum(bool(_CODE.match(word)) for word in words)
    return 2 * code_count > len(words) and bool(is_frequent or has_identifier_name)


def find_symbol(name: str, column: Column) -> str:
    """Return the currency symbol or percent sign of the numbers in `column`, or "" for none."""
    if not isinstance(column, TextColumn):
        return ""
    example_by_symbol = {}
    for value in column.values:
        match = _SYMBOL.search(value)
        if value.strip("0.,") and _NUMBER_LIKE.fullmatch(value):  # Zero is the same in any unit.
            example_by_symbol[match[2] or match[3] if match else ""] = value
    if "%" not in example_by_symbol:  # Spreadsheets often mark only the first amount.
        example_by_symbol.pop("", None)
    if len(example_by_symbol) > 1:
        first, second, *_ = example_by_symbol.values()
        raise ValueError(
            f"The column {name!r} mixes units, as in {first!r} and {second!r}. Convert it to one."
        )
    return next(iter(example_by_symbol), "")


def infer_number_format(cells: Iterable[str], dialect: Dialect) -> Dialect:
    """Set the decimal and thousands separators of `dialect`, if `cells` can have only one value."""
    candidates = {cell for cell in cells if "," in cell or "." in cell}
    if all(_FLOAT_LITERAL.fullmatch(cell) for cell in candidates if _NUMBER_LIKE.fullmatch(cell)):
        return dialect
    readings = [
        reading
        for cell in candidates
        if any(reading := [_normalize_number(cell, *marks) for marks in NUMBER_FORMATS])
    ]
    values_by_format = {
        marks: values
        for marks, values in zip(NUMBER_FORMATS, zip(*readings, strict=True), strict=False)
        if None not in values
    }
    dialect = replace(
        dialect, possible_formats=list(values_by_format) if readings else NUMBER_FORMATS
    )
    if dialect.decimal or dialect.thousands is not None or len(set(values_by_format.values())) != 1:
        return dialect
    decimal, thousands = marks = next(iter(values_by_format))
    if marks == NUMBER_FORMATS[0]:
        return dialect
    return replace(dialect, decimal=decimal, thousands=thousands or None)


def parse_numbers(name: str, column: Column, dialect: Dialect) -> FloatArray:
    """Return the values of `column` as floats, with NaN for missing values."""
    if isinstance(column, TextColumn):
        find_symbol(name, column)
        marks = dialect.decimal or ".", dialect.thousands or ""
        parsed = [_parse_number(value, marks) for value in column.values]
        if (is_invalid := np.array([value is None for value in parsed], bool)[column.codes]).any():
            raise _build_parse_error(name, column, int(is_invalid.argmax()), dialect)
        column = np.array(parsed, np.float64)[column.codes]
    elif dialect.decimal is None and _may_have_thousands_points(column):
        row = int((column % 1 > 0).argmax())
        raise ValueError(
            f"The column {name!r} has {column[row]:.3f} in data row {row + 1}, among larger "
            "integers. If the point is a thousands separator, pass --decimal , --thousands . and "
            "otherwise pass --decimal ."
        )
    if (is_infinite := np.isinf(column)).any():
        raise ValueError(
            f"The column {name!r} has an infinite value in data row {is_infinite.argmax() + 1}. "
            "If that is a missing value, pass --missing=inf."
        )
    return column


def _may_have_thousands_points(column: FloatArray) -> bool:
    """Return whether values such as 850 and 1.250 may mean 850 and 1250."""
    if (
        len(column)
        and abs(first := column.item(0)) % 1
        and not (1 <= abs(first) == round(abs(first), 3))
    ):
        return False
    for values in (column[:1000], column):  # The first rows rule out most columns.
        values = np.abs(values[np.isfinite(values)])
        decimals = values[values % 1 > 0]
        if (values >= 1000).any() or (decimals < 1).any() or (decimals != decimals.round(3)).any():
            return False
    integers = values[values % 1 == 0]
    if not len(integers) or (decimals == decimals.round(1)).all():
        return False
    return bool(
        integers.max() >= max(100, decimals.max()) and np.median(integers) > 2 * np.median(decimals)
    )


def _parse_number(text: str, marks: NumberFormat) -> float | None:
    """Return the value of `text`: NaN if it is missing, and None if it is invalid."""
    if text.casefold() in NUMERIC_MISSING_WORDS:
        return np.nan
    literal = _normalize_number(text, *marks)
    return None if literal is None else float(literal)


def parse_decimal(text: str, dialect: Dialect) -> Decimal | None:
    """Return the exact value of `text`, or None if it is not a number.

    Flags and Parquet files use a decimal point regardless of `dialect`, so it is accepted too.
    """
    if (not text[-1:].isdigit() and not text.endswith((".", ","))) or _SYMBOL.match(text):
        return None
    literal = _normalize_number(text, dialect.decimal or ".", dialect.thousands or "")
    literal = literal or _normalize_number(text, ".", "")
    return None if literal is None else Decimal(literal, Context(traps=[]))


def _normalize_number(text: str, decimal: str, thousands: str) -> str | None:
    """Convert `text` to a Python float literal, or return None if it is not a number."""
    text = re.sub(r"\s", " ", _SYMBOL.sub(r"\1", text, count=1).replace("−", "-"))
    if thousands:
        escaped = re.escape(thousands)
        pattern = rf"^[-+]?[1-9]\d{{0,2}}({escaped}\d{{2,3}})*{escaped}\d{{3}}(?!\d)"
        text = re.sub(pattern, lambda match: match[0].replace(thousands, ""), text)
    if decimal == ",":
        text = text.translate(str.maketrans(",.", ".,"))
    return text if _FLOAT_LITERAL.fullmatch(text) else None


def _build_parse_error(name: str, column: TextColumn, row: int, dialect: Dialect) -> ValueError:
    """Build the error for the invalid value in `row`, with the flags that would read `column`."""
    value = column.values[column.codes[row]]
    if any(_parse_number(value, marks) is not None for marks in NUMBER_FORMATS):
        numbers = [text for text in column.values if _NUMBER_LIKE.fullmatch(text)]
        flags_by_values: dict[Any, str] = {}
        for decimal, thousands in dialect.possible_formats:
            values = tuple(_normalize_number(text, decimal, thousands) for text in numbers)
            flags = Dialect(decimal=decimal, thousands=thousands or (dialect.thousands and ""))
            if None not in values:
                flags_by_values.setdefault(values, flags.format_flags())
        hint = "No single format reads all numbers of this file; write them in one format."
        if flags_by_values:
            hint = f"To read that as a number, pass {' or '.join(flags_by_values.values())} ."
    elif _NUMBER_LIKE.fullmatch(value):
        hint = "Remove units and symbols from the file."
    else:
        hint = f"If that marks a missing value, pass --missing={shlex.quote(value)} ."
    return ValueError(
        f"The column {name!r} should hold numbers, but has {value!r} in data row {row + 1}. {hint}"
    )
