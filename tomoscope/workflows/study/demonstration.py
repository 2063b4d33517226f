"""A simulated tumour study with a known treatment effect: two groups, a baseline and three time points."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tomoscope.analysis.rois import Roi
from tomoscope.core.errors import InputError
from tomoscope.core.parsing.quantities import parse_timepoint_s
from tomoscope.core.paths.home import expand_user_path
from tomoscope.core.sample import BASELINE, Sample
from tomoscope.storage.files import check_path_unused
from tomoscope.storage.store.copying import ProgressCallback
from tomoscope.storage.store.reader import StoredScan
from tomoscope.workflows.acquire.api import acquire
from tomoscope.workflows.study.stored_rois import save_rois
from tomoscope.workflows.study.table import PlannedAnimal, StudyPlan, save_study_plan

TIMEPOINTS = (BASELINE, "1 h", "24 h", "48 h")
MEDIAN_TUMOUR_PMOL = {"control": 300.0, "treated": 150.0}  # before clearance
HALF_LIFE_H = 30.0
MAX_GROUP_SIZE = 50
_PROFILE, _STUDY_NAME, _PROBE, _DOSE = "sim-torso", "demonstration", "ICG", "2 nmol"
_LOG_AMOUNT_DEVIATION = 0.2  # between animals
_TUMOUR_DIAMETER_MM = 8.0
_ROI_MARGIN_MM = 0.5
_TUMOUR_HEIGHT_RANGE_MM = (14.0, 26.0)


@dataclass(frozen=True)
class SimulatedAnimal:
    design: PlannedAnimal
    seed: int
    tumour_pmol: float
    tumour_height_mm: float


def sample_animals(seed: int, group_size: int) -> list[SimulatedAnimal]:
    """Draw the animals of both groups, with log-normal tumour amounts."""
    rng = np.random.default_rng([seed, 17])
    animals: list[SimulatedAnimal] = []
    for group, median_pmol in MEDIAN_TUMOUR_PMOL.items():
        for _ in range(group_size):
            design = PlannedAnimal(
                animal=f"m{len(animals) + 1:02d}", group=group, weight_g=round(rng.normal(22, 1.5), 1)
            )
            tumour_pmol = float(median_pmol * np.exp(rng.normal(0, _LOG_AMOUNT_DEVIATION)))
            height_mm = float(rng.uniform(*_TUMOUR_HEIGHT_RANGE_MM))
            animals.append(SimulatedAnimal(design, int(rng.integers(2**31)), tumour_pmol, height_mm))
    return animals


def simulate_scan(directory: Path, animal: SimulatedAnimal, timepoint: str, *, has_dye: bool = True) -> StoredScan:
    """Acquire and reconstruct one scan, in a pose and with noise that depend on the animal and `timepoint`."""
    elapsed_s = parse_timepoint_s(timepoint) or 0.0
    scan_seed = animal.seed + int(elapsed_s)
    simulation = {
        "seed": animal.seed,
        "pose_seed": scan_seed,
        "noise_seed": scan_seed,
        "dose": "targeted" if has_dye else "none",
        "tumours": [
            {"height_mm": animal.tumour_height_mm, "diameter_mm": _TUMOUR_DIAMETER_MM, "pmol": animal.tumour_pmol}
        ],
        "since_injection_s": elapsed_s,
        "half_life_s": HALF_LIFE_H * 3600,
    }
    schedule = {"baseline": True} if timepoint == BASELINE else {"timepoint": timepoint, "dose": _DOSE}
    sample = Sample.parse({"study": _STUDY_NAME, "probe": _PROBE, **dict(animal.design), **schedule})
    path = directory / f"{animal.design.animal}-{timepoint.replace(' ', '')}.zarr"
    return acquire(_PROFILE, path, sample=sample, simulation=simulation).scan


def draw_tumour_roi(scan: StoredScan) -> None:
    """Store a sphere named "tumour" around the ground-truth tumour of `scan`."""
    (tumour,) = (scan.header.truth or {})["tumours"]
    size_mm = (tumour["diameter_mm"] + 2 * _ROI_MARGIN_MM,) * 3
    save_rois(scan.path, [Roi(name="tumour", centre_mm=np.round(tumour["centre_xyz_mm"], 2).tolist(), size_mm=size_mm)])


def simulate_study(
    directory: str | Path, seed: int = 0, group_size: int = 4, progress: ProgressCallback | None = None
) -> Sequence[SimulatedAnimal]:
    """Write the scans and study.yaml into the new `directory`. Each animal's ROI is drawn on its 1 h scan."""
    if not 1 <= group_size <= MAX_GROUP_SIZE or seed < 0:
        raise InputError(f"group_size must be from 1 to {MAX_GROUP_SIZE}, and seed must not be negative.")
    directory = expand_user_path(directory)
    check_path_unused(directory)
    animals = sample_animals(seed, group_size)
    designs = tuple(animal.design for animal in animals)
    save_study_plan(
        directory, StudyPlan(study=_STUDY_NAME, probe=_PROBE, dose=_DOSE, timepoints=TIMEPOINTS, animals=designs)
    )
    schedule = [(animal, timepoint) for animal in animals for timepoint in TIMEPOINTS]
    for completed_count, (animal, timepoint) in enumerate(schedule, 1):
        scan = simulate_scan(directory, animal, timepoint)
        if timepoint == TIMEPOINTS[1]:
            draw_tumour_roi(scan)
        if progress:
            progress(completed_count, len(schedule))
    return animals
