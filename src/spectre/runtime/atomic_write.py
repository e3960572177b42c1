"""Atomic file writes: write to a temporary file, then rename it."""

import os
import secrets
import shutil
import stat
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO


@contextmanager
def open_atomic(file: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Open a temporary file that replaces `file` only if the block raises no exception."""
    if Path(file).exists() and not Path(file).is_file():  # A pipe or device cannot be replaced.
        with open(file, "wb") as stream:
            yield stream
        return
    target = Path(file).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(
            f"Cannot write {file}: the directory {target.parent} does not exist."
        )
    temporary_path = target.with_name(f".spectre-{secrets.token_hex(8)}")
    try:
        with temporary_path.open("xb") as stream:
            yield stream
            _sync_stream(stream)
        if target.exists():
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def replace_files(contents: Mapping[Path, bytes]) -> Iterator[None]:
    """Write all `contents` to temporary files, run the block, and only then rename them.

    The first file in `contents` is renamed last.
    """
    with ExitStack() as stack:
        for file, content in contents.items():
            stream = stack.enter_context(open_atomic(file))
            stream.write(content)
            _sync_stream(stream)
        yield


def _sync_stream(stream: IO[bytes]) -> None:
    stream.flush()
    if stat.S_ISREG(os.fstat(stream.fileno()).st_mode):  # fsync fails on a pipe or a device.
        os.fsync(stream.fileno())
