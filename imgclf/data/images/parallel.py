"""A parallel map that selects serial, thread or process execution from the measured time per call."""

import functools
import itertools
import math
import signal
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor

from imgclf.host.cpu import get_core_count

_MAX_WORKERS = 16
_MIN_THREADED_SECONDS = 0.001  # Per call. Pillow releases the GIL, but contention makes threads slower below this.
_MIN_MULTIPROCESS_SECONDS = 1.0  # For all remaining calls; starting the processes takes about 0.2 s.
_WINDOW_SIZE = 128
_MAX_BATCH_BYTES = 2**22
_BATCH_SECONDS = 0.02
_PREFETCH_BATCHES = 16  # Computed by the calling thread while the processes start.


def map_items_in_parallel[T, R](
    function: Callable[[T], R], items: Sequence[T], result_bytes: int
) -> Generator[R, None, None]:
    """Yields `function(item)` for each item, in order. `result_bytes`, the size of one result, bounds prefetching."""
    worker_count, max_batch_size = min(_MAX_WORKERS, get_core_count()) - 1, math.ceil(_MAX_BATCH_BYTES / result_bytes)
    durations: deque[float] = deque(maxlen=_WINDOW_SIZE)
    for completed_count, item in enumerate(items, 1):
        start_time = time.perf_counter()
        result = function(item)
        durations.append(time.perf_counter() - start_time)
        yield result
        if not worker_count:
            continue
        # Several consecutive calls must be slow, because imports and other processes delay single calls.
        has_very_slow_calls = _has_slow_calls(durations, 2, 5 * _MIN_THREADED_SECONDS)
        if has_very_slow_calls or _has_slow_calls(durations, 12, _MIN_THREADED_SECONDS):
            batch_size = min(math.ceil(_BATCH_SECONDS / durations[-1]), max_batch_size)
            pool = ThreadPoolExecutor(worker_count)
            yield from _map_batches(pool, worker_count, function, items[completed_count:], batch_size)
            return
        median_seconds = 0 if completed_count % _WINDOW_SIZE else sorted(durations)[_WINDOW_SIZE // 2]
        if median_seconds * (len(items) - completed_count) > _MIN_MULTIPROCESS_SECONDS:
            batch_size = min(_WINDOW_SIZE, max_batch_size)
            yield from _map_items_in_processes(worker_count, function, items[completed_count:], batch_size)
            return


def _has_slow_calls(durations: deque[float], call_count: int, min_seconds: float) -> bool:
    latest_durations = itertools.islice(reversed(durations), call_count)
    return len(durations) >= call_count and all(seconds > min_seconds for seconds in latest_durations)


def _map_items_in_processes[T, R](
    worker_count: int, function: Callable[[T], R], items: Sequence[T], batch_size: int
) -> Iterator[R]:
    import loky  # multiprocessing would either fork JAX's threads or rerun the user's script in each worker.

    completed_count = 0
    try:
        # Only the parent process handles SIGINT; the idle timeout terminates the workers if the parent is killed.
        ignore_sigint = functools.partial(signal.signal, signal.SIGINT, signal.SIG_IGN)
        pool = loky.ProcessPoolExecutor(worker_count, timeout=30, initializer=ignore_sigint)
        for result in _map_batches(pool, worker_count, function, items, batch_size):
            yield result
            completed_count += 1
    except (OSError, NotImplementedError, BrokenExecutor):  # Some containers do not allow semaphores or subprocesses.
        yield from map(function, items[completed_count:])


def _map_batches[T, R](
    pool: Executor, worker_count: int, function: Callable[[T], R], items: Sequence[T], batch_size: int
) -> Iterator[R]:
    """Runs batches in `pool`, or in the calling thread while the queue of `pool` is full. Shuts `pool` down."""
    futures: deque[Future[list[R]]] = deque()
    with pool:
        for batch in itertools.batched(items, batch_size):
            results = map(function, batch)  # Lazy and picklable: `list` evaluates it in the worker.
            if sum(not future.done() for future in futures) < 3 * worker_count:
                futures.append(pool.submit(list, results))
            else:
                futures.append(Future())
                futures[-1].set_result(list(results))
            while futures and (futures[0].done() or len(futures) > 3 * worker_count + _PREFETCH_BATCHES):
                yield from futures.popleft().result()
        while futures:
            yield from futures.popleft().result()
