"""MAP-PGAN's two generators, one for compact targets and one for animals, and the range that each covers."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from tomoscope.core.errors import InputError
from tomoscope.fmt.inverse.network_inputs import CHANNEL_COUNT
from tomoscope.models.map_pgan import Generator
from tomoscope.models.map_pgan_animal import AnimalGenerator
from tomoscope.models.weights import get_bundled_weights_path, read_weights, select_device
from tomoscope.reconstruction.fmt.measurements import FmtMeasurements

COMPACT_NETWORK, ANIMAL_NETWORK = "map-pgan", "map-pgan-animal"
_RANGE_MARGIN = 0.1
# What every recipe draws from. Compact weights state the rest of their range, because it follows the rig.
_FIXED_RANGES = {
    COMPACT_NETWORK: {"musp_per_mm": (0.7, 1.5)},
    ANIMAL_NETWORK: {
        "musp_per_mm": (0.5, 1.5),
        "mua_per_mm": (0, 0.08),
        "diameter_mm": (11, 42),
        "projections": (3, 16),
    },
}


@dataclass(frozen=True, eq=False)
class MapPganNetwork:
    generator: Generator | AnimalGenerator
    trained_range: dict[str, Any]
    sha256: str

    def find_range_violation(self, measurements: FmtMeasurements) -> str | None:
        """Describe the first property of `measurements` that is outside the training range, if there is one.

        More projections or less absorption than in training are within range.
        """
        min_projections = self.trained_range["projections"][0]
        if measurements.projection_count < min_projections:
            return f"fewer than {min_projections:g} projections"
        lower_mm, upper_mm = measurements.body.bounds_mm
        optics = measurements.body.optics
        for name, value, (minimum, maximum), unit in (
            ("a width", (upper_mm - lower_mm)[:2].max(), self.trained_range["diameter_mm"], " mm"),
            ("absorption", optics.mua_per_mm, (0, self.trained_range["mua_per_mm"][1]), "/mm"),
            ("scattering", optics.musp_per_mm, self.trained_range["musp_per_mm"], "/mm"),
        ):
            if not minimum * (1 - _RANGE_MARGIN) <= value <= maximum * (1 + _RANGE_MARGIN):
                return f"{name} of {value:.3g}{unit} (only {minimum:g} to {maximum:g})"
        return None


def load_network(weights: Path | None, device: str | None, bundled_name: str = COMPACT_NETWORK) -> MapPganNetwork:
    """Return the cached network of either kind in `weights`, or else the bundled one called `bundled_name`."""
    path = weights or get_bundled_weights_path(bundled_name)
    return _read_network(path, path.stat().st_mtime_ns if path.exists() else 0, device)


@lru_cache(maxsize=3)
def _read_network(path: Path, modified_ns: int, device: str | None) -> MapPganNetwork:
    """Read the weights file. `modified_ns` is only part of the cache key."""
    weights = read_weights(COMPACT_NETWORK, path)
    config, is_animal = weights.config, weights.network == ANIMAL_NETWORK
    if missing_keys := {"widths", "pass_count" if is_animal else "range"} - config.keys():
        raise InputError(f"{path} does not describe its network: it lacks {' and '.join(sorted(missing_keys))}.")
    generator = (
        AnimalGenerator(config["widths"], config["pass_count"], config.get("has_detector", False))
        if is_animal
        else Generator(CHANNEL_COUNT, config["widths"])
    )
    weights.load_into(generator)
    generator.eval().to(select_device(device), memory_format=torch.channels_last_3d)  # type: ignore[call-overload]
    return MapPganNetwork(generator, _FIXED_RANGES[weights.network] | config.get("range", {}), weights.sha256)
