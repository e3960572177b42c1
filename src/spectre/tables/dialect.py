"""The options for reading a table file, which a saved model stores."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

# The keys of the saved format, which are also the names of the fields and of the flags.
_OPTION_NAMES = (
    "separator",
    "quote",
    "decimal",
    "thousands",
    "encoding",
    "skip",
    "sheet",
    "missing",
    "date_format",
)
type NumberFormat = tuple[str, str]
"""A decimal separator and a thousands separator, which may be empty."""
NUMBER_FORMATS = tuple(
    (decimal, thousands)
    for thousands in ("", ",", ".", " ", "'", "’")
    for decimal in ".,"
    if thousands != decimal
)


@dataclass(frozen=True)
class Dialect:
    """The values of the read options, with None for each that was neither passed nor inferred."""

    separator: str | None = None
    quote: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    encoding: str | None = None
    skip: int | None = None
    sheet: str | None = None
    missing: Sequence[str] | None = None
    date_format: str | None = None
    possible_formats: Sequence[NumberFormat] = field(default=NUMBER_FORMATS, compare=False)
    """The formats that an error may suggest, because they suit the rest of the file too."""

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Build from parsed arguments, or from the `read_options` of a saved model."""
        return cls(**{name: options[name] for name in _OPTION_NAMES if name in options})

    def to_options(self) -> dict[str, Any]:
        """Return the options that are set, under the keys of the saved format."""
        return {name: value for name in _OPTION_NAMES if (value := getattr(self, name)) is not None}

    @property
    def quote_mark(self) -> str:
        """The quote character, or "" for none."""
        return '"' if self.quote is None else self.quote

    def apply_overrides(self, overrides: Dialect) -> Self:
        """Return these options, with each one that `overrides` sets replaced."""
        options = self.to_options() | overrides.to_options()
        if options.get("thousands") == options.get("decimal", "."):
            # The two separators must differ, so the saved one is dropped.
            del options["thousands" if overrides.thousands is None else "decimal"]
        return self.from_options(options)

    def format_flags(self) -> str:
        return " ".join(
            f"--{key.replace('_', '-')}={shlex.quote(str(value))}"
            for key, values in self.to_options().items()
            for value in (values if key == "missing" else [values])
        )
