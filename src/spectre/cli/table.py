"""The columns of a file by name, and the errors that they raise together."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from spectre.inputs import scalars
from spectre.tables.columns import Column, count_rows, normalize_text

# The name that the reader generates for a column with an empty header.
GENERATED_NAME = re.compile(r"column\d+")
_NUMERIC_NAME = re.compile(r"[-+.,_\d]+")
# The errors that are explained in full. The columns of any others are only listed.
_MAX_EXPLAINED_ERRORS = 20


class Table(dict[str, Column]):
    @property
    def row_count(self) -> int:
        return count_rows(next(iter(self.values())))

    def resolve_name(self, name: str, role: str = "column") -> str:
        """Return the key that matches `name`, ignoring case if the match is then unique."""
        name = normalize_text(name)
        if name in self:
            return name
        matches = [key for key in self if key.casefold() == name.casefold()]
        if len(matches) == 1:
            return matches[0]
        try:
            return scalars.validate_choice(role, name, self)
        except ValueError as error:
            if len(self) == 1:
                raise ValueError(
                    f"{error} The file was read as one column. Pass --separator."
                ) from None
            unnamed_count = sum(
                bool(GENERATED_NAME.fullmatch(key) or _NUMERIC_NAME.fullmatch(key)) for key in self
            )
            if 2 * unnamed_count < len(self):
                raise
            raise ValueError(
                f"{error} At least half of the column names are empty or numeric, but a "
                "header row is required. If other lines precede it, pass their number to --skip."
            ) from None


class ColumnErrors:
    """Collects an error for each column, so that one run reports them all."""

    def __init__(self) -> None:
        self._errors: dict[str, ValueError] = {}

    @contextmanager
    def collect_error(self, name: str, remedy: str = "") -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            self._errors[name] = ValueError(f"{error} {remedy}".strip())

    def raise_errors(self) -> None:
        errors = list(self._errors.values())[:_MAX_EXPLAINED_ERRORS]
        if other_names := list(self._errors)[_MAX_EXPLAINED_ERRORS:]:
            errors.append(ValueError(f"These columns have problems too: {', '.join(other_names)}"))
        if errors:
            raise ExceptionGroup("Some columns cannot be read.", errors)
