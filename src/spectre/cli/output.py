"""The output of a command. A failed write leaves all output files unchanged."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from spectre.runtime.atomic_write import replace_files


@dataclass(frozen=True)
class CommandOutput:
    stdout: str
    files: dict[Path, bytes]


def write_output(output: CommandOutput) -> None:
    """Replace the files only after all of them, and standard output, have been written."""
    with replace_files(output.files):
        if output.stdout:
            _write_stdout(output.stdout)


def _write_stdout(text: str) -> None:
    if sys.stdout is None:
        raise OSError("Cannot write to standard output: it is closed.")
    try:
        sys.stdout.buffer.write(text.encode())
        sys.stdout.buffer.flush()
    except OSError as error:
        # Otherwise the interpreter flushes the same buffer at exit, and fails again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # A reader such as `head` may stop early.
            raise OSError(f"Cannot write to standard output: {error.strerror}.") from None
