"""Validation of scalar options."""

from collections.abc import Collection
from difflib import get_close_matches
from math import inf
from numbers import Integral, Real
from typing import Any

import numpy as np
from array_api_compat import is_torch_array

from spectre.inputs.tensors import require_reverse_mode

# An error message lists the valid choices only up to this count.
_MAX_LISTED_CHOICES = 40


def validate_real(name: str, value: object) -> float:
    """Return `value` as a Python float. Reject a bool."""
    if type(value) is float:  # Fast path: the checks below are measurable in small fits.
        return value
    if (isinstance(value, np.ndarray) or is_torch_array(value)) and value.ndim == 0:  # type: ignore[attr-defined]
        require_reverse_mode(value)
        value = value.item()  # type: ignore[attr-defined]
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a real number, not {type(value).__name__} ({value!r}).")
    return float(value)


def validate_positive(name: str, value: object) -> float:
    number = validate_real(name, value)
    if not 0.0 < number < inf:
        raise ValueError(f"{name} must be positive and finite, not {number}.")
    return number


def validate_non_negative(name: str, value: object) -> float:
    number = validate_real(name, value)
    if not 0.0 <= number < inf:
        raise ValueError(f"{name} must be finite and at least 0, not {number}.")
    return number


def validate_fraction(name: str, value: object) -> float:
    number = validate_real(name, value)
    if not 0.0 <= number <= 1.0:
        raise ValueError(f"{name} must be between 0 and 1, not {number}.")
    return number


def validate_tweedie_power(name: str, value: object) -> float:
    number = validate_real(name, value)
    if not 1.0 <= number <= 2.0:
        raise ValueError(
            f"{name} must be between 1 and 2, where the log-link loss is convex, not {number}."
        )
    return number


def validate_fraction_list(name: str, values: Any) -> list[float]:
    """Return one fraction or a sequence of them as a list, in order and with any duplicates."""
    is_sequence = not isinstance(values, Real | str) and np.ndim(values) > 0
    numbers = [validate_fraction(name, value) for value in (values if is_sequence else [values])]
    if not numbers:
        raise ValueError(f"{name} is empty; pass at least one value.")
    return numbers


def validate_unique_fractions(name: str, values: Any) -> list[float]:
    """Return `validate_fraction_list` without duplicates."""
    return list(dict.fromkeys(validate_fraction_list(name, values)))


def validate_non_negative_int(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    validate_non_negative(name, value)
    return int(value)


def validate_positive_int(name: str, value: object) -> int:
    if not (number := validate_non_negative_int(name, value)):
        raise ValueError(f"{name} must be at least 1, not 0.")
    return number


def validate_bool(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def validate_choice(
    name: str, value: object, choices: Collection[str], error_type: type[Exception] = ValueError
) -> str:
    if isinstance(value, str) and value in choices:
        return value
    choice_by_lowercase = {choice.lower(): choice for choice in choices}
    message = f"Unknown {name} {value!r}."
    if matches := get_close_matches(str(value).lower(), choice_by_lowercase):
        suggestions = " or ".join(repr(choice_by_lowercase[match]) for match in matches)
        message += f" Did you mean {suggestions}?"
    if len(choices) <= _MAX_LISTED_CHOICES:
        message += f" The choices are: {', '.join(choices)}."
    raise error_type(message)
