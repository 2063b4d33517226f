"""Checkpoints: the weights, optimiser state and progress of a run, in one safetensors file."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from tomoscope.core.errors import InputError

CHECKPOINT_FILE_NAME = "checkpoint.safetensors"


@dataclass
class RunState:
    steps: int = 0
    seconds: float = 0.0
    progress: float = 0.0  # from 0 to 1
    history: list[dict[str, float]] = field(default_factory=list)  # step, seconds, mean losses, "validation ..."
    validation: dict[str, float] = field(default_factory=dict)  # the latest metrics


def write_checkpoint(
    directory: Path,
    state: RunState,
    parts: Mapping[str, torch.nn.Module],
    optimisers: Mapping[str, torch.optim.Optimizer],
) -> None:
    tensors: dict[str, torch.Tensor] = {}
    for name, module in parts.items():
        tensors |= {f"weights/{name}/{key}": tensor for key, tensor in module.state_dict().items()}
        for index, moments in optimisers[name].state_dict()["state"].items():
            tensors |= {f"moments/{name}/{index}/{key}": tensor for key, tensor in moments.items()}
    temporary_path = (directory / CHECKPOINT_FILE_NAME).with_suffix(".partial")
    cpu_tensors = {key: tensor.cpu().clone(memory_format=torch.contiguous_format) for key, tensor in tensors.items()}
    save_file(cpu_tensors, temporary_path, {"state": json.dumps(asdict(state))})
    temporary_path.replace(directory / CHECKPOINT_FILE_NAME)


def read_checkpoint(
    directory: Path, parts: Mapping[str, torch.nn.Module], optimisers: Mapping[str, torch.optim.Optimizer]
) -> RunState:
    """Restore `parts` and `optimisers` in place."""
    try:
        with safe_open(directory / CHECKPOINT_FILE_NAME, "pt") as file:
            stored_keys = set(file.keys())
            for name, module in parts.items():
                module.load_state_dict({key: file.get_tensor(f"weights/{name}/{key}") for key in module.state_dict()})
                parameters = [weight for group in optimisers[name].param_groups for weight in group["params"]]
                for key in (key for key in stored_keys if key.startswith(f"moments/{name}/")):
                    index, moment = key.split("/")[-2:]
                    parameter, tensor = parameters[int(index)], file.get_tensor(key)
                    if tensor.shape == parameter.shape:  # a fused optimiser requires equal memory layouts
                        tensor = torch.empty_like(parameter, dtype=tensor.dtype).copy_(tensor)
                    optimisers[name].state[parameter][moment] = tensor.to(parameter.device, copy=True)
            return RunState(**json.loads(file.metadata()["state"]))
    except OSError, SafetensorError, RuntimeError:
        raise InputError(f"{directory} holds no checkpoint of this recipe to resume.") from None
