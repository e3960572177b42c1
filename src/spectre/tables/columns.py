"""A column of numbers or text, whichever file or library it came from."""

import unicodedata
from typing import Any, NamedTuple

import numpy as np

from spectre.runtime.types import FloatArray, IndexArray

_BOOLEAN_WORDS = {"": np.nan, "false": 0.0, "true": 1.0, "no": 0.0, "yes": 1.0}


class TextColumn(NamedTuple):
    """A dictionary-encoded column: row `i` has the text `values[codes[i]]`."""

    values: list[str]
    codes: IndexArray


Column = FloatArray | TextColumn
"""A missing value is NaN in a numeric column, and the empty string in a text column."""


def normalize_text(text: str) -> str:
    """Strip surrounding whitespace, and convert to Unicode normal form NFC."""
    return unicodedata.normalize("NFC", text.strip())


def count_rows(column: Column) -> int:
    return len(column.codes if isinstance(column, TextColumn) else column)


def get_missing_mask(column: Column) -> Any:
    if isinstance(column, TextColumn):
        return np.array([not value for value in column.values], bool)[column.codes]
    return np.isnan(column)


def select_rows(column: Column, rows: Any) -> Column:
    """Index `column` by the mask or slice `rows`, and drop text values that no longer occur."""
    if not isinstance(column, TextColumn):
        values: FloatArray = column[rows]
        return values
    used_codes, codes = np.unique(column.codes[rows], return_inverse=True)
    return TextColumn([column.values[code] for code in used_codes], codes)


def build_text_column(words: list[str], codes: IndexArray) -> TextColumn:
    """Return the column whose row `i` has the text `words[codes[i]]`. Words may repeat."""
    indices = {word: index for index, word in enumerate(sorted(set(words)))}
    return TextColumn(list(indices), np.array([indices[word] for word in words], np.int64)[codes])


def convert_to_text(column: Column) -> TextColumn:
    if isinstance(column, TextColumn):
        return column
    numbers, codes = np.unique(column, return_inverse=True)
    words = [
        "" if np.isnan(number) else repr(number).removesuffix(".0") for number in numbers.tolist()
    ]
    return TextColumn(words, codes)


def convert_booleans(column: Column) -> Column:
    """Convert a column of true and false, or yes and no, to 1 and 0. Return any other unchanged."""
    if not isinstance(column, TextColumn) or len(column.values) > 4 * len(_BOOLEAN_WORDS):
        return column
    words = [value.lower() for value in column.values]
    if not set(words) <= _BOOLEAN_WORDS.keys():
        return column
    return np.array([_BOOLEAN_WORDS[word] for word in words])[column.codes]
