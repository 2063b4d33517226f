"""The group of processes that train together under `torchrun`. Without it, the group has one process."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as distributed


@dataclass(frozen=True)
class ProcessGroup:
    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def is_main_process(self) -> bool:
        """Only the main process validates and writes files."""
        return self.rank == 0

    def synchronise_progress(self, progress: float, should_stop: bool) -> tuple[float, bool]:
        """Return the maximum progress and whether any process requests a stop, so that all end at the same step."""
        if self.world_size == 1:
            return progress, should_stop
        values = torch.tensor([progress, should_stop], dtype=torch.float64, device=self.device)
        distributed.all_reduce(values, distributed.ReduceOp.MAX)
        return float(values[0]), bool(values[1])

    def average_gradients(self, parameters: Iterable[torch.Tensor]) -> None:
        if self.world_size > 1:
            for parameter in parameters:
                if parameter.grad is not None:
                    distributed.all_reduce(parameter.grad.div_(self.world_size))

    def wait_at_barrier(self) -> None:
        if self.world_size > 1:
            distributed.barrier()


@contextmanager
def join_process_group(device: torch.device) -> Iterator[ProcessGroup]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield ProcessGroup(device)
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield ProcessGroup(device, distributed.get_rank(), distributed.get_world_size())
        distributed.barrier()  # the main process may still be validating and saving
    finally:
        distributed.destroy_process_group()
        time.sleep(0.5)  # gloo's threads abort the process if Python exits before they release their tensors
