"""Weight files: safetensors, with the network's name and configuration in the metadata."""

import hashlib
import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from tomoscope.core.errors import InputError
from tomoscope.core.paths.bundled import get_bundled_directory
from tomoscope.storage.files import retry_while_in_use


@dataclass(frozen=True)
class Weights:
    path: Path
    config: dict[str, Any]  # the architecture and the range of the training inputs
    tensors: dict[str, torch.Tensor]
    sha256: str
    network: str

    def load_into(self, module: torch.nn.Module) -> None:
        try:
            module.load_state_dict(self.tensors)
        except RuntimeError:
            raise InputError(f"The tensors in {self.path} do not fit the network that it describes.") from None


def get_bundled_weights_path(network: str) -> Path:
    return get_bundled_directory("models") / f"{network}.safetensors"


def save_weights(path: Path, network: str, config: dict[str, Any], tensors: dict[str, torch.Tensor]) -> None:
    """Write `tensors` in half precision, replacing the file atomically."""
    half_tensors = {
        name: (tensor.half() if tensor.is_floating_point() else tensor).contiguous().cpu()
        for name, tensor in tensors.items()
    }
    temporary_path = path.with_suffix(".partial")
    save_file(half_tensors, temporary_path, {"network": network, "config": json.dumps(config)})
    retry_while_in_use(lambda: temporary_path.replace(path))


def read_weights(network: str, path: Path | None = None) -> Weights:
    """Read the weights at `path`, or the bundled ones. A variant such as "map-pgan-animal" passes for "map-pgan"."""
    if path is None:
        path = get_bundled_weights_path(network)
        if not path.exists():
            raise InputError(f"No {network} weights ship with tomoscope: train some and pass them as `weights`.")
    try:
        with safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
        config = json.loads(metadata.get("config", "{}"))
    except (OSError, SafetensorError, ValueError) as error:
        raise InputError(f"{path} is not a readable safetensors file: {error}.") from None
    stored_network = metadata.get("network", "another program")
    if not f"{stored_network}-".startswith(f"{network}-"):
        raise InputError(f"{path} holds weights for {stored_network}, not for {network}.")
    return Weights(path, config, tensors, hashlib.sha256(path.read_bytes()).hexdigest(), stored_network)


@cache
def select_device(name: str | None = None) -> torch.device:
    """Return the torch device `name`. The default is CUDA if it is available, and otherwise the CPU."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).cpu()
    except RuntimeError, AssertionError, ImportError:
        raise InputError(f"The torch device {name!r} is not available on this computer.") from None
    return device
