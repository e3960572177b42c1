"""The progress bar of the current task, shared by all of its threads."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

lazy from tqdm import tqdm

# Seconds before the bar appears when `progress=None`.
_DELAY_SECONDS = 1.0


class _LazyProgressBar:
    """A counter that imports tqdm and creates its bar only after `delay` seconds.

    `tqdm(delay=...)` would start a monitor thread even for the shortest interactive fit.
    """

    def __init__(self, total: int, unit: str, delay: float) -> None:
        self.total = total
        self._unit = unit
        self._completed_count = 0
        self._display_time = time.monotonic() + delay
        self._lock = threading.Lock()
        self._bar: Any = None

    def advance_count(self, count: int) -> None:
        with self._lock:
            self._completed_count += count
            if self._bar is None and time.monotonic() >= self._display_time:
                self._bar = tqdm(
                    desc="spectre",
                    total=self.total or None,
                    initial=self._completed_count,
                    unit=self._unit,
                    miniters=0,
                )
            if self._bar is not None:
                self._bar.total = max(self.total, self._completed_count) if self.total else None
                self._bar.update(self._completed_count - self._bar.n)

    def close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()


_current_bar: ContextVar[_LazyProgressBar | None] = ContextVar("current_bar", default=None)


@contextmanager
def _activate_bar(bar: _LazyProgressBar | None) -> Iterator[None]:
    token = _current_bar.set(bar)
    try:
        yield
    finally:
        _current_bar.reset(token)
        if bar:
            bar.close_bar()


def show_progress(
    enabled: bool | None, total: int = 0, unit: str = "fit"
) -> AbstractContextManager[None]:
    """Show a bar during a block. None shows it after a delay, in a terminal or notebook only."""
    if enabled is None and ("ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())):
        return _activate_bar(_LazyProgressBar(total, unit, _DELAY_SECONDS))
    return _activate_bar(_LazyProgressBar(total, unit, 0.0)) if enabled else suspend_progress()


def suspend_progress() -> AbstractContextManager[None]:
    """Ignore progress updates during a block, such as a nested solve."""
    return _activate_bar(None) if _current_bar.get() else nullcontext()


def increase_total(count: int) -> None:
    if bar := _current_bar.get():
        bar.total += count


def advance_progress(count: int) -> None:
    if bar := _current_bar.get():
        bar.advance_count(count)
