"""Fits and parallel tasks with several threads, worker processes and interrupts."""

import _thread
import multiprocessing
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_info, threadpool_limits

import spectre
from spectre.runtime import threads
from spectre.solver.quadratic import hybrid
from tests.oracle import make_regression

X, Y = make_regression(4000, 600)


def fit_coef(_=None):
    return spectre.fit(X, Y, 0.01).coef


def test_fit_is_independent_of_thread_count():
    for thread_count in (1, 3):
        with threadpool_limits(thread_count):
            actual = fit_coef()
        assert_allclose(actual, fit_coef(), atol=1e-12)


def test_concurrent_fits_agree_and_restore_blas_thread_count():
    original_info = threadpool_info()
    with ThreadPoolExecutor(4) as pool:
        for actual in pool.map(fit_coef, range(8)):
            assert_allclose(actual, fit_coef(), atol=1e-12)
    assert threadpool_info() == original_info


@pytest.mark.parametrize("start_method", multiprocessing.get_all_start_methods())
def test_fit_runs_in_a_worker_process(start_method):
    expected = fit_coef()
    with multiprocessing.get_context(start_method).Pool(1) as pool:
        actual = pool.apply_async(spectre.fit, (X, Y, 0.01)).get(120)
    assert_allclose(actual.coef, expected, atol=1e-12)


def test_keyboard_interrupt_stops_a_non_terminating_solve(monkeypatch, request):
    # A job that a shell starts in the background ignores the signal.
    original_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, original_handler))
    calls, original_info = [], threadpool_info()

    def solve_nothing(*_):
        calls.append(None)
        if len(calls) == 20:
            _thread.interrupt_main()
        return 0

    monkeypatch.setattr(hybrid, "solve_alphas", solve_nothing)
    with pytest.raises(KeyboardInterrupt):
        spectre.cross_validate(X, Y)
    assert threadpool_info() == original_info


def test_run_parallel_cancels_other_tasks_after_an_error():
    barrier, cancelled_indices = threading.Barrier(2), []

    def run_task(index):
        barrier.wait(30)
        if index:
            raise KeyError
        try:
            for _ in range(3000):
                threading.Event().wait(0.01)
                threads.raise_if_cancelled()
        except BaseException:
            cancelled_indices.append(index)
            raise

    with threadpool_limits(2), threads.limit_blas_threads(), pytest.raises(KeyError):
        threads.run_parallel(run_task, [0, 1], cost=1e9)
    assert cancelled_indices == [0]


def test_nested_call_releases_its_arrays_while_the_workers_are_busy():
    barrier = threading.Barrier(2)

    def run_nested(_):
        barrier.wait(30)
        array = X[:1].copy()
        reference = weakref.ref(array)
        threads.run_parallel(array.item, [0, 1], cost=1e9)
        del array
        is_released = reference() is None
        barrier.wait(30)
        return is_released

    with threadpool_limits(2), threads.limit_blas_threads():
        assert threads.run_parallel(run_nested, [0, 1], cost=1e9) == [True, True]
