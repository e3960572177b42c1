"""Warnings that point at the user's code."""

import os
import warnings


def warn_at_caller(message: str, category: type[Warning]) -> None:
    """Issue a warning that points at the user's call."""
    package_directory = os.path.dirname(os.path.dirname(__file__)) + os.sep
    warnings.warn(message, category, skip_file_prefixes=(package_directory,))
