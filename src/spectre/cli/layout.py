"""The layout of a delimited file: its separator, its header, and the lines that are not rows."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from statistics import median_high
from typing import Any, NamedTuple

from spectre.tables.dialect import Dialect

# This separator stands for runs of spaces and tabs.
WHITESPACE = " "
# The unit separator of ASCII, which no text has, makes a file one column.
NO_SEPARATOR = "\x1f"
# Of the separators that split equally many lines alike, the first is the least likely in a value.
_SEPARATORS = ("\t", ";", "|", ",")
# The few sampled rows of a wide table have this many fields, however many comments precede them.
_MIN_WIDE_FIELDS = 5000
_WORDS, _SEPARATED_NUMBER = re.compile(r"[^\W\d_]\S* +\S|:$"), re.compile(r"[;|\t][-+]?\d")
_NUMBER = re.compile(r"\s*[-+]?[\d.,]+([eE][-+]?\d+)?\s*")


class Layout(NamedTuple):
    separator: str
    names: list[str]
    """One for each field of a row, and empty where the header has none."""
    skipped_lines: list[str]
    """The lines above the header, beyond those of `--skip`."""
    data_start: int
    """The index of the first line after the header."""
    rows: list[list[str]]
    """The rows among the sampled lines."""
    has_row_names: bool
    """Whether the header lacks a name for the first field."""


def split_lines(lines: Iterable[str], separator: str, quote: str) -> Iterator[list[str]]:
    """Return a `csv.reader` of `lines`."""
    is_whitespace = separator == WHITESPACE
    if is_whitespace:
        lines = (line.strip().replace("\t", " ") + "\n" for line in lines)
    quoting: Any = csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE
    csv.field_size_limit(2**31 - 1)
    return csv.reader(
        lines,
        delimiter=separator,
        quotechar=quote or None,
        quoting=quoting,
        skipinitialspace=is_whitespace,
    )


def detect_layout(lines: list[str], dialect: Dialect) -> Layout:
    """Find the layout from the first `lines` of a file, of which at least one is not blank."""
    skip = dialect.skip or 0
    lines = lines[skip:]
    separator = dialect.separator or _detect_separator(lines, dialect.quote_mark)
    reader = split_lines(lines, separator, dialect.quote_mark)
    records = [(row, reader.line_num) for row in reader if "".join(row).strip()]  # type: ignore[attr-defined]
    if not records:
        raise ValueError(f"It has no header after the {skip} lines of --skip.")
    rows = [row for row, _ in records]
    width = _find_common_width(rows)[0]
    nonempty_count = median_high(_count_nonempty_fields(row) for row in rows if len(row) == width)
    for index, (header, stop) in enumerate(records):
        data_rows = [row for row in rows[index + 1 :] if len(row) == width]
        is_explicit = index == 0 and dialect.skip is not None
        is_title = _count_nonempty_fields(header) < min(nonempty_count, max(2, nonempty_count / 2))
        names = None if is_title and not is_explicit else _align_header(header, width, data_rows)
        if names is not None:
            start = records[index - 1][1] if index else 0
            has_row_names = len(header) < width and names[: len(header)] != header
            return Layout(separator, names, lines[:start], skip + stop, data_rows, has_row_names)
        is_header = _count_nonempty_fields(header) >= max(2, width / 2) and not is_note(header)
        if is_explicit or (data_rows and is_header and not _is_header(data_rows[0], data_rows[-1])):
            raise ValueError(f"Its header has {len(header)} fields, but its rows have {width}.")
    raise ValueError("It has no header row.")


def is_note(fields: list[str]) -> bool:
    """Return whether a line without the right number of `fields` is prose, and not malformed."""
    first, *others = fields
    if first.startswith(("#", "```")) or not "".join(fields).strip(" \t-=+|\x1a"):
        return True
    has_words = _WORDS.search(first) and not _SEPARATED_NUMBER.search(first)
    return bool(has_words) and all(field.startswith(" ") or not field for field in others)


def is_prose(words: list[str]) -> bool:
    """Apply `is_note` to a line that was split at whitespace."""
    number_count = sum(bool(_NUMBER.fullmatch(word)) for word in words)
    return 2 * number_count < len(words) and is_note([" ".join(words)])


def has_number(fields: list[str]) -> bool:
    return any(map(_NUMBER.fullmatch, fields))


def _count_nonempty_fields(row: list[str]) -> int:
    return len(row) - list(map(str.strip, row)).count("")


def _find_common_width(rows: list[list[str]]) -> tuple[int, int]:
    """Return the number of fields of the rows that hold the most fields, and their count."""
    return max(Counter(map(len, rows)).items(), key=lambda item: (item[0] * item[1], item[0]))


def _detect_separator(lines: list[str], quote: str) -> str:
    """Return the separator that splits the most lines, a header among them, into equal parts."""
    counts = {}
    for separator in (*_SEPARATORS, WHITESPACE):
        if not any(separator in line for line in lines):
            continue
        rows = [row for row in split_lines(lines, separator, quote) if "".join(row).strip()]
        if not (split_rows := [row for row in rows if len(row) > 1]):
            continue
        width, count = _find_common_width(split_rows)
        header = next(row for row in split_rows if len(row) >= width - 1)
        # In a file of one column, only the values have commas or spaces, or only the name.
        is_one_column = (
            len(rows[0]) == 1
            and header is rows[1]
            and (
                header[0][:1].isdigit()
                or (separator == WHITESPACE and not _is_header(header, rows[-1]))
            )
        )
        is_common = 3 * count > len(rows) or width * count > _MIN_WIDE_FIELDS + len(rows)
        if is_common and not is_one_column and not (count == 1 and len(rows[-1]) == 1):
            counts[separator] = count + (len(header) == width - 1)
        if counts and separator == _SEPARATORS[-1]:
            break
    return max(counts, key=counts.__getitem__, default=NO_SEPARATOR)


def _align_header(header: list[str], width: int, rows: list[list[str]]) -> list[str] | None:
    """Return a name for each of `width` fields, or None if `header` cannot be their header."""
    if len(header) >= width:
        return None if "".join(header[width:]).strip() else header[:width]
    if len(header) < width - 1 or not rows:
        return None
    if not any(row[-1].strip() for row in rows):
        return [*header, ""]  # Only the rows end with a separator.
    # R writes distinct row names, and no header for them.
    is_number = len(rows) < 3 and _NUMBER.fullmatch(rows[0][0])  # It may be half of 1,5.
    has_row_names = len({row[0] for row in rows}) == len(rows) and not is_number
    is_header_next = _is_header(rows[0][1:], rows[-1][1:])
    return ["", *header] if has_row_names and not is_header_next and not is_note(header) else None


def _is_header(fields: list[str], later_fields: list[str]) -> bool:
    return not has_number(fields) and has_number(later_fields)
