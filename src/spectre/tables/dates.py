"""Columns of dates, datetimes and durations, as numbers of days.

Dates count from 1970-01-01 UTC; a datetime without an offset is taken as UTC.
"""

import calendar
import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache, partial

import numpy as np

from spectre.runtime.types import FloatArray
from spectre.tables.columns import Column, TextColumn, convert_to_text
from spectre.tables.number_parser import NUMERIC_MISSING_WORDS

# The orders of day, month and year that inference considers.
_FIELD_ORDERS = ("dmy", "mdy", "ymd")
# Distinct values sampled to detect a column's kind. More would slow tables with much text.
_SAMPLE_SIZE = 200
_SECONDS_PER_DAY = 86_400
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
# Python leaves LC_TIME at "C" unless a program sets it, so these names are English.
_MONTHS = {"sept": 9} | {
    names[number].lower(): number
    for names in (calendar.month_name, calendar.month_abbr)
    for number in range(1, 13)
}
_DATE_AND_TIME = re.compile(r"(.+?)(?:(?:T|,?\s+)(\d{1,2}:\d\d.*))?", re.DOTALL)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,?\s+)?"
_MONTH_NAME = f"(?:{'|'.join(_MONTHS)})"
# In Jan-24 and 15-Jan the number may be a day or a year, so these need --date-format.
_PARTIAL_DATE = re.compile(rf"{_WEEKDAY}(?:{_MONTH_NAME}[-/\s]+\d\d?|\d\d?[-/\s]{_MONTH_NAME})")
_DATE_FIELDS = re.compile(
    _WEEKDAY + r"(\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?([-/.\s]+)(\d{1,2}|[a-z]{3,9})(?:st|nd|rd|th)?"
    r"[-/.,\s]+(\d{1,4})\.?"
)
_YEAR_AND_MONTH = re.compile(r"([12]\d{3})[-/](\d\d)|([a-z]{3,9}|\d\d?(?=/))[-/\s]([12]\d{3})")
_TIME = re.compile(
    r"(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:[.,]\d+)?))?"
    r"\s*(?P<period>[ap]m)?\s*(?:z|utc|gmt)?"
    r"(?:(?P<sign>[-+])(?P<offset_hour>\d\d):?(?P<offset_minute>\d\d)?)?"
)
_CLOCK_DURATION = re.compile(
    r"(?:([-+]?\d+(?:\.\d+)?) days?,?\s*)?(?:([-+]?)(\d+):([0-5]\d):([0-5]\d(?:[.,]\d+)?))?"
)
_ISO_DURATION = re.compile(
    r"(-?)P(?=.*[DHMS])(?:(\d+)D)?(?:T(?:(\d+)H)?(?:(\d+)M)?(?:(\d+(?:\.\d+)?)S)?)?"
)

type Parser = Callable[[str], float | None]


def detect_temporal_kind(column: Column, date_format: str | None) -> str | None:
    """Return "date" or "duration" if at least half of the distinct values are of that kind."""
    if not isinstance(column, TextColumn):
        # The first rows reject most columns, which avoids formatting all of their numbers.
        is_date_column = (
            date_format
            and _contains_compact_dates(column[~np.isnan(column)][:_SAMPLE_SIZE], date_format)
            and _contains_compact_dates(column, date_format)
        )
        return "date" if is_date_column else None
    values = _list_present_values(column)
    sample = values[:: len(values) // _SAMPLE_SIZE + 1]

    def is_date(value: str) -> bool:
        # Ignore the time, so that an invalid time is an error rather than a category.
        date_text, _ = _split_time(value)
        if _PARTIAL_DATE.fullmatch(date_text.lower()):
            return True
        return any(_parse_date(date_text, order) is not None for order in _FIELD_ORDERS) or bool(
            date_format and _parse_formatted(value, date_format) is not None
        )

    if not sample:
        return None
    if 2 * sum(map(is_date, sample)) >= len(sample):
        return "date"
    duration_count = sum(
        _parse_duration(value) is not None or _parse_time(value) is not None for value in sample
    )
    return "duration" if 2 * duration_count >= len(sample) else None


def parse_dates(
    name: str, column: Column, date_format: str | None, order: str | None = None
) -> tuple[FloatArray, str | None]:
    """Return days since the epoch (NaN if missing), and the field order if one was needed.

    `date_format` applies if it matches any value, and otherwise `order`. Without either, the order
    is the only one that makes every value a valid date.
    """
    text = convert_to_text(column)
    values = _list_present_values(text)
    if date_format and any(_parse_formatted(value, date_format) is not None for value in values):

        def parse_value(value: str) -> float | None:
            days = _parse_formatted(value, date_format)
            return _parse_datetime(value, None) if days is None else days

        return _parse_column(name, text, parse_value, f"dates as {date_format}"), None
    is_order_known = True
    if order is None and any(_parse_datetime(value, None) is None for value in values):
        order, is_order_known = _infer_order(name, values)
    known_order = order if is_order_known else None
    description = f"dates in the order {'-'.join(known_order)}" if known_order else "dates"
    days = _parse_column(name, text, partial(_parse_datetime, order=order), description)
    return days, known_order


def parse_durations(name: str, column: Column) -> FloatArray:
    """Return durations in days (NaN if missing). A time of day counts from midnight."""
    text = convert_to_text(column)
    # In a column that also has 1:02:03, 18:30 may be minutes and seconds, not a time of day.
    values = _list_present_values(text)
    has_seconds = {value.count(":") > 1 for value in values}
    is_time = len(has_seconds) == 1 and all(_parse_time(value) is not None for value in values)
    parser = _parse_time if is_time else _parse_duration
    return _parse_column(name, text, parser, "durations such as 1 day 02:30:00")


def validate_date_format(date_format: str) -> None:
    try:
        if "%" not in date_format:
            raise ValueError("it has no % directive")
        datetime.strptime(_EPOCH.strftime(date_format), date_format)
    except (ValueError, re.PatternError) as error:
        raise ValueError(
            f"--date-format must be a strptime format such as %d/%m/%Y, not {date_format!r}: "
            f"{error}."
        ) from None


def _infer_order(name: str, values: list[str]) -> tuple[str, bool]:
    """Return the order that parses the most `values`, and whether it is the only one.

    Several orders are accepted only if they give the same dates, as they do for 01/01/2024.
    """
    parsed = {order: [_parse_datetime(value, order) for value in values] for order in _FIELD_ORDERS}
    best_order = min(_FIELD_ORDERS, key=lambda order: parsed[order].count(None))
    if None in parsed[best_order]:
        return best_order, False  # `_parse_column` reports the invalid value.
    alternatives = [
        order for order in _FIELD_ORDERS if order != best_order and None not in parsed[order]
    ]
    for alternative in alternatives:
        for value, days, alternative_days in zip(
            values, parsed[best_order], parsed[alternative], strict=True
        ):
            if days != alternative_days:
                flags = " or ".join(
                    f"--date-format '{_suggest_format(value, order)}'"
                    for order in (best_order, *alternatives)
                )
                raise ValueError(
                    f"The column {name!r} has ambiguous dates, such as {value!r}. Pass {flags}."
                )
    return best_order, not alternatives


def _suggest_format(value: str, order: str) -> str:
    fields = iter(order)

    def select_directive(match: re.Match[str]) -> str:
        field, token = next(fields, ""), match[0]
        if token.isalpha():
            return "%b" if len(token) == 3 else "%B"
        return "%Y" if len(token) == 4 else f"%{field}"

    return re.sub(r"\d+|[A-Za-z]+", select_directive, _split_time(value)[0])


def _list_present_values(column: TextColumn) -> list[str]:
    return [value for value in column.values if value.casefold() not in NUMERIC_MISSING_WORDS]


def _contains_compact_dates(column: FloatArray, date_format: str) -> bool:
    """Return whether every number is a date in `date_format`, as 20240131 is in %Y%m%d."""
    values = _list_present_values(convert_to_text(column))
    with suppress(ValueError):
        return bool(values) and all(
            datetime.strptime(value, date_format).strftime(date_format) == value for value in values
        )
    return False


def _parse_column(name: str, column: TextColumn, parser: Parser, description: str) -> FloatArray:
    days = [
        np.nan if value.casefold() in NUMERIC_MISSING_WORDS else parser(value)
        for value in column.values
    ]
    if (is_invalid := np.array([value is None for value in days], bool)[column.codes]).any():
        row = int(is_invalid.argmax())
        value = column.values[column.codes[row]]
        raise ValueError(
            f"The column {name!r} should hold {description}, but has {value!r} in data row "
            f"{row + 1}. Pass --date-format, or --missing={shlex.quote(value)} if that is a "
            "missing value."
        )
    return np.array(days, np.float64)[column.codes]


def _split_time(value: str) -> tuple[str, str | None]:
    match = _DATE_AND_TIME.fullmatch(value)
    return (match[1], match[2]) if match else (value, None)


def _parse_date_and_time(value: str, date_parser: Parser) -> float | None:
    """Parse the date in `value` with `date_parser`, and add the time that may follow it."""
    date_text, time_text = _split_time(value)
    days, fraction = date_parser(date_text), _parse_time(time_text) if time_text else 0.0
    return None if days is None or fraction is None else days + fraction


def _parse_datetime(value: str, order: str | None) -> float | None:
    return _parse_date_and_time(value, partial(_parse_date, order=order))


def _parse_formatted(value: str, date_format: str) -> float | None:
    def parse_text(text: str) -> float | None:
        with suppress(ValueError):
            return _count_epoch_days(datetime.strptime(text, date_format))
        return None

    days = parse_text(value)
    return _parse_date_and_time(value, parse_text) if days is None else days


def _count_epoch_days(timestamp: datetime) -> float:
    return (timestamp.replace(tzinfo=timestamp.tzinfo or UTC) - _EPOCH) / timedelta(days=1)


@lru_cache(2**14)  # The timestamps of one day share their date.
def _parse_date(text: str, order: str | None) -> float | None:
    """Parse a date. `order` applies only if the field order of `text` is ambiguous."""
    text = text.lower()
    if match := _YEAR_AND_MONTH.fullmatch(text):
        year, month, day = match[1] or match[4], match[2] or match[3], "1"
    elif match := _DATE_FIELDS.fullmatch(text):
        first, separator, second, third = match.groups()
        if len(first) == 4 and first.isdigit():
            order = "ymd"
        elif first.isalpha():
            order = "mdy"
        elif second.isalpha() and len(third) == 4:
            order = "dmy"
        elif len(third) < 4 and separator != "/" and second.isdigit() and len(text) < 8:
            return None  # A version or a code, such as 1.2.10.
        if order is None:
            return None
        fields = dict(zip(order, (first, second, third), strict=True))
        year, month, day = fields["y"], fields["m"], fields["d"]
    else:
        return None
    if len(day) <= 2:
        with suppress(ValueError):
            year_number = datetime.strptime(year, "%y" if len(year) == 2 else "%Y").year
            return _count_epoch_days(
                datetime(year_number, _MONTHS.get(month) or int(month), int(day))
            )
    return None


def _parse_time(text: str) -> float | None:
    """Return the time since midnight UTC, in days."""
    if not (match := _TIME.fullmatch(text.lower())):
        return None
    hour, minute = int(match["hour"]), int(match["minute"])
    if match["period"]:
        hour = hour % 12 + 12 * (match["period"] == "pm")
    if match["sign"]:
        offset = 60 * int(match["offset_hour"]) + int(match["offset_minute"] or 0)
        minute += offset if match["sign"] == "-" else -offset
    return _convert_clock_to_days(hour, minute, match["second"])


def _parse_duration(text: str) -> float | None:
    if match := _CLOCK_DURATION.fullmatch(text):
        days, sign, hours, minutes, seconds = match.groups()
        clock = _convert_clock_to_days(int(hours or 0), int(minutes or 0), seconds)
        return float(days or 0) + (-clock if sign == "-" else clock)
    if match := _ISO_DURATION.fullmatch(text):
        sign, days, hours, minutes, seconds = match.groups()
        total = int(days or 0) + _convert_clock_to_days(int(hours or 0), int(minutes or 0), seconds)
        return -total if sign else total
    return None


def _convert_clock_to_days(hours: int, minutes: int, seconds: str | None) -> float:
    second_count = 3600 * hours + 60 * minutes + float((seconds or "0").replace(",", "."))
    return second_count / _SECONDS_PER_DAY
