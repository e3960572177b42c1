"""The thread pool shared by matrix products, kernels, outputs and folds.

Idle BLAS threads spin, which halves the speed of any other pool. During a solve, BLAS is therefore
limited to one thread, and this pool takes over its thread count. `OMP_NUM_THREADS` and
`threadpoolctl.threadpool_limits` thus control this pool too.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ContextDecorator
from contextvars import ContextVar, copy_context
from functools import partial
from itertools import pairwise

from spectre.runtime.blas import BlasLimit, get_blas_libraries
from spectre.runtime.kernel_cache import acquire_compiler_locks, release_compiler_locks

# A thread's task must take several times as long as waking the thread (about 50 µs). The unit of
# cost, here and in the solver, is one number streamed from memory: about 0.2 ns.
_MIN_COST_PER_THREAD = 600_000


class _ThreadState(threading.local):
    """The calling thread's depth of nested solves, and its limit on per-thread BLAS libraries."""

    def __init__(self) -> None:
        self.depth = 0
        self.blas_limit = BlasLimit()


class _Pool:
    """The worker threads and the process-wide BLAS limit, shared by concurrent solves."""

    def __init__(self) -> None:
        # Reentrant, so that a signal handler can fork on the thread that holds it.
        self.lock = threading.RLock()
        self.solve_count = 0
        self.thread_count = 1
        self._blas_limit = BlasLimit()
        self._executor = self._create_executor()

    def begin_solve(self) -> None:
        with self.lock:
            self.solve_count += 1
            process_wide, thread_local = get_blas_libraries()
            if thread_local:
                _state.blas_limit.limit_libraries(thread_local)
            if self.solve_count == 1:
                self._blas_limit.limit_libraries(process_wide)
                counts = self._blas_limit.original_counts | _state.blas_limit.original_counts
                thread_count = min(counts.values()) if counts else os.process_cpu_count() or 1
                if thread_count != self.thread_count:
                    self.thread_count = thread_count
                    self._executor = self._create_executor()

    def end_solve(self) -> None:
        with self.lock:
            self.solve_count -= 1
            if _state.blas_limit.original_counts:
                _state.blas_limit.restore_counts()
            if self.solve_count == 0:
                self._blas_limit.restore_counts()

    def submit_task[Result](self, task: Callable[[], Result]) -> Future[Result] | None:
        """Schedule `task`. Return None once the main thread has ended, which stops all workers."""
        try:
            return self._executor.submit(task)
        except RuntimeError as error:
            if "shutdown" not in str(error):
                raise
            return None

    def reset_after_fork(self) -> None:
        """Drop the workers and the solves of all other threads, which a child does not inherit."""
        self._executor = self._create_executor()
        self.solve_count = min(_state.depth, 1)
        if self.solve_count == 0:
            self._blas_limit.restore_counts()

    def _create_executor(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(max(1, self.thread_count - 1), "spectre", self._limit_worker)

    def _limit_worker(self) -> None:
        with self.lock:
            BlasLimit().limit_libraries(get_blas_libraries()[1])


_state, _pool = _ThreadState(), _Pool()
# The error lists of the enclosing `run_parallel` calls.
_error_lists: ContextVar[tuple[list[BaseException], ...]] = ContextVar("error_lists", default=())


def _acquire_fork_locks() -> None:
    # OpenBLAS stops its threads before a fork, and deadlocks if their count is being set then.
    _pool.lock.acquire()
    # A child would inherit these locked if another thread were loading or compiling a kernel.
    acquire_compiler_locks()


def _release_fork_locks() -> None:
    release_compiler_locks()
    _pool.lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_acquire_fork_locks,
        after_in_parent=_release_fork_locks,
        after_in_child=_release_fork_locks,
    )
    os.register_at_fork(after_in_child=_pool.reset_after_fork)


class _SolveScope(ContextDecorator):
    """A reentrant context. It is a class because a generator would slow down small fits."""

    def __enter__(self) -> None:
        _state.depth += 1
        if _state.depth == 1:
            try:
                _pool.begin_solve()
            except BaseException:
                self.__exit__()
                raise

    def __exit__(self, *_: object) -> None:
        _state.depth -= 1
        if _state.depth == 0:
            _pool.end_solve()


def limit_blas_threads() -> _SolveScope:
    """Limit BLAS to one thread for a block. The pool runs tasks only inside such a block."""
    return _SolveScope()


def get_thread_count(cost: float) -> int:
    """Return the number of threads to use for a computation of the estimated `cost`."""
    if cost < _MIN_COST_PER_THREAD or not _pool.solve_count:
        return 1
    return int(min(_pool.thread_count, cost / _MIN_COST_PER_THREAD))


def split_range(length: int, max_slice_count: int) -> list[slice]:
    """Split `range(length)` into at most `max_slice_count` slices of nearly equal length."""
    slice_count = min(max_slice_count, length)
    if slice_count <= 1:
        return [slice(0, length)]
    boundaries = (length * index // slice_count for index in range(slice_count + 1))
    return [slice(start, stop) for start, stop in pairwise(boundaries)]


def is_in_parallel_task() -> bool:
    """Return whether the caller is a task of `run_parallel`, so that other threads are busy."""
    return bool(_error_lists.get())


def raise_if_cancelled() -> None:
    """Raise CancelledError if a parallel task has failed or was interrupted. Long loops call it."""
    if any(_error_lists.get()):
        raise CancelledError


def run_parallel[Item, Result](
    task: Callable[[Item], Result], items: Sequence[Item], cost: float
) -> list[Result]:
    """Return `[task(item) for item in items]`, using threads if the total `cost` justifies them.

    The caller runs tasks too and never waits for a worker that has not started, so nested calls
    cannot deadlock.
    """
    worker_count = min(len(items), get_thread_count(cost)) - 1
    if worker_count <= 0:
        return [task(item) for item in items]
    pending = [(index, partial(task, item)) for index, item in enumerate(items)]
    queue = iter(pending)
    results: dict[int, Result] = {}
    errors: list[BaseException] = []

    def process_queue() -> None:
        _error_lists.set((*_error_lists.get(), errors))
        try:
            for index, call in queue:
                raise_if_cancelled()
                results[index] = call()
        except BaseException as error:
            errors.append(error)

    futures = [
        _pool.submit_task(partial(copy_context().run, process_queue)) for _ in range(worker_count)
    ]
    try:
        copy_context().run(process_queue)
        for future in futures:
            if future and not future.cancel():
                future.result()
    except BaseException as error:
        errors.append(error)
    if errors:
        raise errors[0]
    # A cancelled future stays queued while the workers are busy, so it must refer to no arrays.
    pending.clear()
    return [results.pop(index) for index in range(len(items))]


def map_pipelined[Item, Result](
    task: Callable[[Item], Result], items: Iterable[Item], can_defer: Callable[[Item], bool]
) -> Iterator[Result]:
    """Yield `task(item)` in order, running tasks on workers while the caller reads `items`.

    Unlike with `Executor.map(buffersize=...)`, the caller runs a task itself when the workers are
    busy, when `can_defer(item)` is false (the next item may overwrite a borrowed buffer), and when
    the main thread has exited, which stops all executors.
    """
    thread_count = get_thread_count(float("inf"))
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            future = None
            unfinished_count = sum(not submitted.done() for submitted in pending)
            if thread_count > 1 and can_defer(item) and unfinished_count < thread_count:
                future = _pool.submit_task(partial(task, item))
            if future is None:
                future = Future()
                future.set_result(task(item))
            pending.append(future)
            del item, future  # Release their memory before the next item is read.
            while pending and (pending[0].done() or len(pending) > 2 * thread_count):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()
