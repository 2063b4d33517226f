"""Where an injected dye goes: a distribution is a weighted sum of tissue compartments."""

from typing import Literal

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.fmt.mouse.anatomy import ORGAN_LABELS, ORGANS, Anatomy

type Clearance = Literal["renal", "hepatic", "targeted", "arbitrary"]

# The first compartments follow the labels. The textures add spatial variation to the tissue that they name.
COMPARTMENTS = (
    "muscle",
    *(organ.name for organ in ORGANS),
    "skin",
    "muscle texture",
    "second muscle texture",
    "intestinal contents",
    "liver texture",
)
_SKIN_MM = 0.9

# Ranges of log-uniform concentrations, relative to muscle's.
_DEFAULT_RANGE = (0.6, 2.5)
_UPTAKE_RANGES: dict[Clearance, dict[str, tuple[float, float]]] = {
    "renal": {"left kidney": (5, 35), "bladder": (5, 50), "liver": (1, 4)},
    "hepatic": {"liver": (4, 30), "spleen": (2, 25), "intestine": (1, 8), "left kidney": (1, 6), "stomach": (0.7, 6)},
    "targeted": {"liver": (1.5, 8), "left kidney": (2, 14), "spleen": (1, 8), "bladder": (0.7, 14)},
    "arbitrary": {organ.name: (0.5, 4 if organ.name == "bone" else 10) for organ in ORGANS}
    | {"liver": (0.6, 25), "left kidney": (0.6, 35), "bladder": (0.5, 35)},
}
TUMOUR_UPTAKE_RANGE = (4.0, 35.0)


def compute_compartments(anatomy: Anatomy, points_mm: Array, labels: Array, depth_mm: Array) -> Array:
    """Return (compartments, points) weights from 0 to 1, for points with those labels and depths below the skin."""
    tissues = labels == np.arange(len(ORGANS) + 1)[:, None]
    texture = 1 / (1 + np.exp(-1.5 * anatomy.texture.evaluate_at(points_mm).T))
    extras = [
        np.clip(1.5 - depth_mm / _SKIN_MM, 0, 1),
        tissues[0] * texture[0],
        tissues[0] * texture[1] ** 2,
        tissues[ORGAN_LABELS["intestine"]] * (texture[2] > 0.5),
        tissues[ORGAN_LABELS["liver"]] * texture[3],
    ]
    return np.concatenate([tissues, extras], dtype=np.float32)


def sample_uptake(rng: np.random.Generator, clearance: Clearance, count: int) -> Array:
    """Return (count, compartments) concentrations, in units of the muscle's."""
    ranges = [_UPTAKE_RANGES[clearance].get(organ.name, _DEFAULT_RANGE) for organ in ORGANS]
    log_low, log_high = np.log([(1, 1), *ranges]).T
    uptake = np.zeros((count, len(COMPARTMENTS)))
    uptake[:, : len(log_low)] = np.exp(rng.uniform(log_low, log_high, (count, len(log_low))))
    columns = dict(zip(COMPARTMENTS, uptake.T, strict=True))
    columns["right kidney"][:] = columns["left kidney"] * np.exp(rng.normal(0, 0.12, count))
    columns["skin"][:] = rng.exponential(1.0, count) * (rng.random(count) < 0.5)
    for texture, tissue, max_fraction in (
        ("muscle texture", "muscle", 0.6),
        ("second muscle texture", "muscle", 0.4),
        ("intestinal contents", "intestine", 1.0),
        ("liver texture", "liver", 0.3),
    ):
        fraction = rng.uniform(0, max_fraction, count)
        columns[texture][:] = 2 * fraction * columns[tissue]
        columns[tissue] *= 1 - fraction
    return uptake
