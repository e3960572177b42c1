"""The detection of columns that identify rows or subjects, and so are not features."""

import re

import numpy as np

from spectre.tables.columns import Column, TextColumn, get_missing_mask
from spectre.tables.frames import PANDAS_INDEX_NAME

# A text column is an identifier if at least this fraction of its values is distinct.
_MIN_DISTINCT_FRACTION = 0.9
# Whole numbers under these names are identifiers even if they repeat, as a patient's does.
_SUBJECT_ID_NAME = re.compile(r"(?i:(^|[\W_])[pu]?id\W*$)|[a-z]I[dD]$")
# Under these names they are only if they are distinct: a price index or an atomic number is not.
_ROW_ID_NAME = re.compile(
    r"(?i:(^|[\W_])(key|index|idx|row|rownames?|no|nr|number)\W*$|^column\d+$|^unnamed)"
)
_CODE_NAME = re.compile(r"(?i)code|ticket|ref|sku|invoice|serial")
# The names under which an unnamed index is read from CSV.
_CSV_INDEX_NAME = re.compile(r"column0+|Unnamed: 0")


def has_identifier_name(name: str) -> bool:
    return bool(
        _SUBJECT_ID_NAME.search(name) or _ROW_ID_NAME.search(name) or _CODE_NAME.search(name)
    )


def is_identifier_column(name: str, column: Column, row_count: int) -> bool:
    """Detect an index, mostly distinct text, or whole numbers that are row numbers or IDs."""
    if PANDAS_INDEX_NAME.fullmatch(name):
        return True
    if isinstance(column, TextColumn):
        present_count = int((~get_missing_mask(column)).sum())
        distinct_count = sum(map(bool, column.values))
        is_distinct = distinct_count >= _MIN_DISTINCT_FRACTION * present_count
        return is_distinct and 2 * present_count > row_count
    if column.item(0) % 1 > 0:  # The first row rules out most numeric columns.
        return False
    values = column[~np.isnan(column)]
    if not len(values) or (values % 1).any():
        return False
    # The index of concatenated or resampled frames repeats its values too.
    if _SUBJECT_ID_NAME.search(name) or (
        _CSV_INDEX_NAME.fullmatch(name) and len(values) >= row_count
    ):
        return True
    is_row_number = (low := values.min()) in (0, 1) and values.max() - low == len(values) - 1
    if 2 * len(values) <= row_count or not (is_row_number or _ROW_ID_NAME.search(name)):
        return False
    return len(np.unique(values)) == len(values)
