"""CUDA graphs: replaying a fixed computation without the launch overhead of each kernel."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor

from tomoscope.core.arrays import Array

_CAPTURE_LOCK = threading.Lock()  # torch captures one graph at a time


class CudaGraphRunner:
    """Calls `function` on host arrays of constant shapes. On CUDA, it is captured on the second call and replayed.

    `function` must not synchronise the device, or copy to it after its first call.
    """

    def __init__(self, function: Callable[..., Tensor], device: torch.device) -> None:
        self._function = function
        self._device = device
        self._lock = threading.Lock()
        self._static_inputs: list[Tensor] = []
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor] | None = None

    @torch.no_grad()
    def __call__(self, *arrays: Array) -> Array:
        if self._device.type != "cuda":
            return self._function(*(torch.as_tensor(array, device=self._device) for array in arrays)).cpu().numpy()
        with self._lock, torch.cuda.device(self._device):
            if not self._static_inputs:
                self._static_inputs = [torch.as_tensor(array, device=self._device) for array in arrays]
                return self._function(*self._static_inputs).cpu().numpy()
            for tensor, array in zip(self._static_inputs, arrays, strict=True):
                tensor.copy_(torch.from_numpy(array), non_blocking=True)
            if self._captured is None:
                self._captured = self._capture_graph()
            graph, output = self._captured
            graph.replay()
            return output.cpu().numpy()

    def _capture_graph(self) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._function(*self._static_inputs)  # warm-up: per-stream library initialisation cannot be captured
        with _CAPTURE_LOCK, torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            return graph, self._function(*self._static_inputs)
