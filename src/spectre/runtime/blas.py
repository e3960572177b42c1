"""Limit the loaded BLAS libraries to one thread, and restore their thread counts."""

from functools import lru_cache
from typing import Any

from threadpoolctl import OpenBLASController, get_cached_controller
lazy from scipy.linalg import cython_blas


def get_blas_libraries() -> tuple[list[Any], list[Any]]:
    """Return the controllers whose thread count is process-wide, and those where it is per thread.

    threadpoolctl scans the loaded libraries again only after a module has been imported.
    """
    # SciPy has its own BLAS. numba loads it at the first kernel call, too late for that solve.
    _ = cython_blas
    return _partition_by_scope(get_cached_controller())


@lru_cache(maxsize=1)
def _partition_by_scope(controller: Any) -> tuple[list[Any], list[Any]]:
    process_wide: list[Any] = []
    thread_local: list[Any] = []
    for library in controller.select(user_api="blas").lib_controllers:
        is_thread_local = library.internal_api == "mkl" or (
            library.internal_api == "openblas" and library.threading_layer == "openmp"
        )
        (thread_local if is_thread_local else process_wide).append(library)
    return process_wide, thread_local


class BlasLimit:
    """A one-thread limit on BLAS libraries, which records their original thread counts."""

    def __init__(self) -> None:
        self.original_counts: dict[Any, int] = {}

    def limit_libraries(self, libraries: list[Any]) -> None:
        """Record the thread counts of `libraries`, and set them to 1."""
        self.original_counts = {library: library.get_num_threads() for library in libraries}
        _set_thread_counts(dict.fromkeys(libraries, 1))

    def restore_counts(self) -> None:
        """Restore each thread count, unless other code has set a new one in the meantime."""
        counts, self.original_counts = self.original_counts, {}
        _set_thread_counts(
            {library: count for library, count in counts.items() if library.get_num_threads() == 1}
        )


def _set_thread_counts(thread_counts: dict[Any, int]) -> None:
    # threadpoolctl makes the first thread that sets OpenBLAS's count its controlling thread, and
    # ignores all others. Concurrent solves start and end on different threads, so take control
    # for these calls, and release it for the application's own.
    OpenBLASController.clear_controlling_thread(force=True)
    for library, thread_count in thread_counts.items():
        library.set_num_threads(thread_count)
    OpenBLASController.clear_controlling_thread(force=True)
