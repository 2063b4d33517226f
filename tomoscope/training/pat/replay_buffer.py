"""A replay buffer of training examples, optionally filled by worker processes."""

import multiprocessing
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from tomoscope.pat.backends.threads import set_thread_count
from tomoscope.pat.sparse_view.network_inputs import SQUARE_SYMMETRIES, NetworkInputs


class ExampleKind(NamedTuple):
    has_reference: bool  # it includes the full view
    size_index: int


type CountRange = tuple[int, int]  # the minimum and maximum number of elements in a sparse view
type ExampleFactory = Callable[[np.random.Generator, ExampleKind, CountRange], NetworkInputs]

_MIN_CAPACITY = 160  # examples of each kind
_CAPACITY_BATCHES = 25
_PREFETCH_PER_WORKER = 4
_worker_factory: ExampleFactory  # set in each worker process


def _initialise_worker(create_example: ExampleFactory) -> None:
    global _worker_factory
    _worker_factory = create_example
    set_thread_count(1)
    torch.set_num_threads(1)
    threadpool_limits(1)


def _create_example_in_worker(seed: int, kind: ExampleKind, count_range: CountRange) -> NetworkInputs:
    """Return the example with its tensors converted to arrays, which are faster to send between processes."""
    example = _worker_factory(np.random.default_rng(seed), kind, count_range)
    return example.map_tensors(np.asarray, torch.device("cpu"))


class ReplayBuffer:
    """Examples cost more to generate than to train on, so each is sampled `reuse` times on average, with flips."""

    def __init__(self, create_example: ExampleFactory, reuse: float, worker_count: int, device: torch.device) -> None:
        self._create_example = create_example
        self._reuse = reuse
        self._worker_count = worker_count
        self._device = device
        self._examples = defaultdict[ExampleKind, deque[NetworkInputs]](deque)
        self._pending = defaultdict[ExampleKind, deque[Future[NetworkInputs]]](deque)
        self._sampled_counts = Counter[ExampleKind]()
        self._generated_counts = Counter[ExampleKind]()
        if worker_count:
            context = multiprocessing.get_context("spawn")
            self._pool = ProcessPoolExecutor(worker_count, context, _initialise_worker, (create_example,))

    def sample_batch(
        self, rng: np.random.Generator, kind: ExampleKind, count_range: CountRange, batch_size: int
    ) -> NetworkInputs:
        examples = self._examples[kind]
        capacity = max(_MIN_CAPACITY, _CAPACITY_BATCHES * batch_size)
        self._sampled_counts[kind] += batch_size
        # One example is generated for each one sampled at first, so that the earliest are not overfitted.
        required_count = min(self._sampled_counts[kind], capacity / 4 + self._sampled_counts[kind] / self._reuse)
        while self._generated_counts[kind] < required_count:
            examples.append(self.move_to_device(self._fetch_example(rng, kind, count_range)))
            self._generated_counts[kind] += 1
            if len(examples) > capacity:
                examples.popleft()
        # A batch needs a single trace length, which can differ between recorded scans.
        sample_count = examples[rng.integers(len(examples))].projector.sample_count
        compatible_examples = [example for example in examples if example.projector.sample_count == sample_count]
        batch = NetworkInputs.from_batches(
            [compatible_examples[index] for index in rng.integers(len(compatible_examples), size=batch_size)]
        )
        return batch.apply_symmetry(SQUARE_SYMMETRIES[rng.integers(len(SQUARE_SYMMETRIES))])

    def move_to_device(self, example: NetworkInputs) -> NetworkInputs:
        return example.map_tensors(lambda values: torch.as_tensor(values, device=self._device), self._device)

    def _fetch_example(self, rng: np.random.Generator, kind: ExampleKind, count_range: CountRange) -> NetworkInputs:
        if not self._worker_count:
            return self._create_example(rng, kind, count_range)
        pending_futures = self._pending[kind]
        while len(pending_futures) < _PREFETCH_PER_WORKER * self._worker_count:
            pending_futures.append(
                self._pool.submit(_create_example_in_worker, int(rng.integers(2**62)), kind, count_range)
            )
        return pending_futures.popleft().result()
