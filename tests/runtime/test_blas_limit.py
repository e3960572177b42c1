"""The BLAS limit and the worker threads across threads, forks and interpreter shutdown."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest.mock import Mock

import pytest
from threadpoolctl import OpenBLASController, ThreadpoolController, threadpool_limits

from spectre.runtime import blas, threads

PREAMBLE = """
import os, signal, sys, threading
from threadpoolctl import OpenBLASController, ThreadpoolController, threadpool_limits
from spectre.runtime import threads

def get_thread_counts():
    return {info["num_threads"] for info in ThreadpoolController().select(user_api="blas").info()}

def run_in_fork(function):
    if not (pid := os.fork()):
        signal.alarm(60)
        print(function(), flush=True)
        os._exit(0)
    os.waitpid(pid, 0)
"""
requires_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def run_program(source):
    result = subprocess.run(
        [sys.executable, "-W", "ignore", "-c", PREAMBLE + source],
        env=os.environ | {"OPENBLAS_NUM_THREADS": "2"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.splitlines()


def get_thread_counts():
    return {info["num_threads"] for info in ThreadpoolController().select(user_api="blas").info()}


@pytest.fixture
def three_blas_threads():
    """Set the count without keeping control of OpenBLAS, as `OMP_NUM_THREADS=3` would."""
    import scipy.linalg  # noqa: F401

    libraries = ThreadpoolController().select(user_api="blas").info()
    if {library.get("threading_layer") for library in libraries} != {"pthreads"}:
        pytest.skip("needs a BLAS with a process-wide thread count")
    OpenBLASController.clear_controlling_thread(force=True)
    limiter = threadpool_limits(3, "blas")
    OpenBLASController.clear_controlling_thread(force=True)
    yield
    OpenBLASController.clear_controlling_thread(force=True)
    with limiter:
        pass


def run_overlapping_solves(probe):
    """Return `probe()` on two threads, after solves of which the first to start ends first."""
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        solves = [(first, ExitStack()), (second, ExitStack())]
        for executor, stack in solves:
            executor.submit(stack.enter_context, threads.limit_blas_threads()).result()
        during = [executor.submit(probe).result() for executor, _ in solves]
        for executor, stack in solves:
            executor.submit(stack.close).result()
        return during, [executor.submit(probe).result() for executor, _ in solves]


@pytest.mark.usefixtures("three_blas_threads")
def test_overlapping_solves_restore_the_thread_count():
    assert run_overlapping_solves(get_thread_counts) == ([{1}, {1}], [{3}, {3}])


@pytest.mark.usefixtures("three_blas_threads")
def test_solve_leaves_other_threads_able_to_set_a_limit():
    with threads.limit_blas_threads():
        assert get_thread_counts() == {1}
    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(threadpool_limits.wrap(2, "blas")(get_thread_counts)).result() == {2}


@pytest.mark.usefixtures("three_blas_threads")
def test_limit_that_ends_during_a_solve_is_not_reinstated():
    with ThreadPoolExecutor(1) as executor, ExitStack() as stack:
        with threadpool_limits(2, "blas"):
            executor.submit(stack.enter_context, threads.limit_blas_threads()).result()
            assert get_thread_counts() == {1}
        executor.submit(stack.close).result()
    assert get_thread_counts() == {3}


def test_per_thread_library_is_limited_and_restored_on_each_thread(monkeypatch):
    state, barrier = threading.local(), threading.Barrier(2)
    library = Mock(
        internal_api="mkl",
        get_num_threads=lambda: getattr(state, "count", 7),
        set_num_threads=lambda count: setattr(state, "count", count),
    )
    controller = Mock(select=lambda **_: Mock(lib_controllers=[library]))
    monkeypatch.setattr(blas, "get_cached_controller", lambda: controller)
    assert run_overlapping_solves(library.get_num_threads) == ([1, 1], [7, 7])

    def get_count_concurrently(_):
        barrier.wait(30)
        return library.get_num_threads()

    with threads.limit_blas_threads():
        assert threads.run_parallel(get_count_concurrently, [0, 1], cost=1e9) == [1, 1]


def test_scipy_blas_is_limited_in_the_first_solve_but_not_imported_before():
    source = """
print("scipy.linalg" in sys.modules)
original_counts = get_thread_counts()
with threads.limit_blas_threads():
    import scipy.linalg
    print(get_thread_counts())
print(get_thread_counts() == original_counts)
"""
    assert run_program(source) == ["False", "{1}", "True"]


@requires_fork
def test_fork_keeps_only_the_solve_of_the_forking_thread():
    source = """
import scipy.linalg
threadpool_limits(3)
OpenBLASController.clear_controlling_thread()
started, finished = threading.Event(), threading.Event()

def solve():
    with threads.limit_blas_threads():
        started.set()
        finished.wait()

threading.Thread(target=solve).start()
started.wait()
run_in_fork(get_thread_counts)
with threads.limit_blas_threads():
    run_in_fork(get_thread_counts)
finished.set()
"""
    assert run_program(source) == ["{3}", "{1}"]


@requires_fork
def test_fork_waits_for_a_compilation_on_another_thread():
    """Also fails if numba renames the private locks that the fork handler acquires."""
    source = """
import numba
from numba.core import event
compiling, forking = threading.Event(), threading.Event()

class Listener(event.Listener):
    def on_start(self, _):
        compiling.set()
        forking.wait()

    def on_end(self, _):
        pass

event.register("numba:compile", Listener())
os.register_at_fork(before=forking.set)
threading.Thread(target=numba.njit(lambda: 1)).start()
compiling.wait()
run_in_fork(numba.njit(lambda: 2))
"""
    assert run_program(source) == ["2"]


def test_thread_that_outlives_the_main_thread_can_run_tasks():
    source = """
def run_tasks():
    threading.main_thread().join()
    with threadpool_limits(2), threads.limit_blas_threads():
        print(threads.run_parallel(abs, [-1, -2], cost=1e9))
        print(list(threads.map_pipelined(abs, [-3, -4], lambda _: True)))

threading.Thread(target=run_tasks).start()
"""
    assert run_program(source) == ["[1, 2]", "[3, 4]"]
