"""The thread count of the PAT kernels, and parallel loops with dynamic scheduling."""

import ctypes
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numba

type ParallelFor = Callable[[Callable[[Any], None], Sequence[Any]], None]

_thread_count: int = numba.config.NUMBA_NUM_THREADS
# Python threads, because numba's default threading layer aborts the process on concurrent access.
_POOL = ThreadPoolExecutor(_thread_count, "projector")
_OPENMP_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def get_thread_count() -> int:
    """Return the number of threads for the projector and the FFTs. The default is `NUMBA_NUM_THREADS`."""
    return _thread_count


def set_thread_count(thread_count: int) -> None:
    """Limit the projector and the FFTs of this process to `thread_count` threads. Torch has its own setting."""
    global _thread_count
    _thread_count = thread_count


def run_in_thread_pool(function: Callable[[Any], None], items: Sequence[Any]) -> None:
    """Call `function` on each item, using the calling thread and the shared pool."""
    pending_items = iter(items)

    def process_items() -> None:
        for item in pending_items:
            function(item)

    futures = [_POOL.submit(process_items) for _ in range(min(get_thread_count(), len(items)) - 1)]
    process_items()
    for future in futures:
        if not future.cancel():  # a task that has not started may be queued behind another caller's tasks
            future.result()


@cache
def _load_gomp_parallel() -> Any:
    """Return `GOMP_parallel` from torch's OpenMP runtime, or None in builds without it (Windows)."""
    import torch

    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def run_in_openmp_team(function: Callable[[Any], None], items: Sequence[Any]) -> None:
    """Call `function` on each item, using torch's OpenMP threads.

    Those threads spin-wait between torch operations and would compete with a separate pool for the cores.
    `function` must not call torch, whose linear algebra is not reentrant inside a parallel region.
    """
    import torch

    thread_count = torch.get_num_threads()
    if thread_count == 1 or len(items) == 1 or not _load_gomp_parallel():
        run_in_thread_pool(function, items)
        return
    pending_items = iter(items)
    errors: list[BaseException] = []

    def process_items(_data: object) -> None:
        try:
            for item in pending_items:
                function(item)
        except BaseException as error:  # exceptions cannot propagate through the C frame
            errors.append(error)

    _load_gomp_parallel()(_OPENMP_CALLBACK(process_items), None, thread_count, 0)
    if errors:
        raise errors[0]
