"""In-process measurement of time and peak memory."""

import time
import timeit
import tracemalloc


def measure_min_ms(function, repeat_count=9):
    """Return the minimum time of `repeat_count` calls of `function`, in milliseconds."""
    time.sleep(0.3)  # BLAS threads still busy-wait after the previous call.
    return 1e3 * min(timeit.repeat(function, number=1, repeat=repeat_count))


def measure_interleaved_ms(functions, budget_seconds=4.0):
    """Return the minimum time of each function in milliseconds, or None where it is None.

    Calls are made round-robin, so that system noise affects all functions equally.
    """
    all_times, deadline = [[] for _ in functions], time.perf_counter() + budget_seconds
    while len(all_times[0]) < 3 or time.perf_counter() < deadline:
        for function, times in zip(functions, all_times, strict=True):
            if function and (len(times) < 3 or min(times) < budget_seconds):
                times.append(timeit.timeit(function, number=1))
    return [1e3 * min(times) if times else None for times in all_times]


def measure_peak_mb(function):
    """Return the peak memory that `function` allocates, in MB, including NumPy and numba arrays."""
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()
