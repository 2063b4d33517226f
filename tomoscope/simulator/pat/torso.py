"""A mouse's torso for PAT: organs and vessels along z, their blood and agent, and the light's fluence in a slice."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage

from tomoscope.core.arrays import Array
from tomoscope.core.pat_simulation import PatSimulation
from tomoscope.fmt.mouse.anatomy import ORGANS, sample_anatomy
from tomoscope.pat.projector import PixelGrid
from tomoscope.pat.spectra import BLOOD_HAEMOGLOBIN_MOL_L, compute_absorption_per_mm
from tomoscope.simulator.pat.fluence import WATER_FRACTION, solve_fluence, upsample_image

GRID = PixelGrid(320, 0.08)
_LABEL_STRIDE = 2  # organs are labelled on a grid this many times coarser
_KIDNEY_HEIGHT_MM = 25.0
_TUMOUR_HEIGHT_MM = 22.0
_MAX_RADIUS_MM = 11.5
_VESSEL_COUNT = 36
_AGENT_UM_PER_UPTAKE = 20.0  # peak concentration in the blood
# Key frame k is at _KEY_FRAME_SCALE * (_KEY_FRAME_RATIO**k - 1) peak times, which keeps the interpolation within 3%.
_KEY_FRAME_SCALE, _KEY_FRAME_RATIO = 0.5, 1.3
_RETENTION_PEAK_RATIO = 6  # of the time at which tissues take up the agent to that of its peak in the blood


class TissueComposition(NamedTuple):
    blood_fraction: float
    oxygen_saturation: float
    agent_retention: float = 0.0  # final concentration, relative to the peak in the blood


TISSUES = {
    "muscle": TissueComposition(0.03, 0.65),
    "intestine": TissueComposition(0.025, 0.7),
    "lungs": TissueComposition(0.12, 0.9),
    "liver": TissueComposition(0.15, 0.6, 0.25),
    "heart": TissueComposition(0.2, 0.8),
    "stomach": TissueComposition(0.02, 0.7),
    "spleen": TissueComposition(0.16, 0.7),
    "left kidney": TissueComposition(0.1, 0.8, 0.02),
    "right kidney": TissueComposition(0.1, 0.8, 0.02),
    "bladder": TissueComposition(0.005, 0.65),
    "bone": TissueComposition(0.03, 0.75),
    "tumour": TissueComposition(0.06, 0.4, 0.12),
    "artery": TissueComposition(0.5, 0.96),
    "vein": TissueComposition(0.5, 0.6),
}
_LABEL_NAMES = ("muscle", *(organ.name for organ in ORGANS), "tumour")


@dataclass(frozen=True, eq=False)
class CompositionMaps:
    """The composition of one slice: (y, x) maps on `GRID`."""

    body: Array  # volume fraction, like the next two
    oxygenated_blood: Array
    deoxygenated_blood: Array
    agent_retention: Array

    @property
    def blood(self) -> Array:
        return np.asarray(self.oxygenated_blood + self.deoxygenated_blood)

    @property
    def oxygen_saturation(self) -> Array:
        """NaN outside the body."""
        return np.asarray(self.oxygenated_blood / np.where(self.body > 0.5, self.blood, np.nan))


class Torso:
    """A `VolumePhantom` whose components are key frames after the injection, between which it interpolates.

    The agent is ICG. It attenuates the light, so the pressure is not linear in its concentration.
    """

    grid = GRID
    reference_height_mm = _TUMOUR_HEIGHT_MM

    def __init__(self, simulation: PatSimulation) -> None:
        self._simulation = simulation
        rng = np.random.default_rng([simulation.seed, 4])
        self._anatomy = sample_anatomy(rng, _KIDNEY_HEIGHT_MM, (_TUMOUR_HEIGHT_MM,))
        lower_mm, upper_mm = self._anatomy.shape.bounds_mm
        self._centre_mm = (lower_mm + upper_mm)[:2] / 2
        radius_mm = np.linalg.norm(self._anatomy.shape.contours_mm - self._centre_mm, axis=-1).max()
        self._scale = float(_MAX_RADIUS_MM / radius_mm)  # in x and y, so that every section fits the field
        # Vessels meander along z, in the unit disc of each section. The first two are the aorta and the vena cava.
        radial_fractions = np.r_[0.15, 0.25, rng.uniform(0.1, 0.85, _VESSEL_COUNT - 2) ** 0.4]
        self._vessel_points = radial_fractions * np.exp(2j * np.pi * rng.random(_VESSEL_COUNT))
        self._vessel_radii_mm = np.r_[0.45, 0.6, rng.uniform(0.1, 0.3, _VESSEL_COUNT - 2)]
        self._vessel_phases = rng.uniform(0, 2 * np.pi, _VESSEL_COUNT)
        self._cached_section: tuple[float, CompositionMaps] | None = None

    def get_section(self, height_mm: float) -> CompositionMaps:
        """Return the true composition at `height_mm`."""
        if self._cached_section is None or self._cached_section[0] != height_mm:
            self._cached_section = height_mm, self._build_section(height_mm)
        return self._cached_section[1]

    def compute_agent_um(self, time_s: float) -> tuple[float, float]:
        """Return the concentration in the blood, and that in a tissue whose `agent_retention` is 1, in umol/L."""
        peak_um = _AGENT_UM_PER_UPTAKE * self._simulation.uptake
        relative_time = max(time_s, 0.0) / self._simulation.uptake_peak_s
        in_blood = 2 * relative_time / (1 + relative_time**2)
        return peak_um * in_blood, peak_um * -math.expm1(-relative_time / _RETENTION_PEAK_RATIO)

    def compute_component_weights(self, time_s: float) -> dict[int, float]:
        if time_s <= 0 or not self._simulation.uptake:
            return {0: 1.0}
        index = int(math.log(1 + time_s / self._simulation.uptake_peak_s / _KEY_FRAME_SCALE, _KEY_FRAME_RATIO))
        start_s, end_s = self._compute_key_time_s(index), self._compute_key_time_s(index + 1)
        fraction = (time_s - start_s) / (end_s - start_s)
        return {index: 1 - fraction, index + 1: fraction}

    def compute_absorption_per_mm(self, height_mm: float, wavelength_nm: float, time_s: float = 0.0) -> Array:
        """Return the true absorption, (y, x), at `time_s` after the injection."""
        section = self.get_section(height_mm)
        oxy, deoxy, water, agent = (
            float(compute_absorption_per_mm(name, [wavelength_nm])[0]) for name in ("HbO2", "Hb", "water", "ICG")
        )
        blood_um, retained_um = self.compute_agent_um(time_s)
        agent_um = blood_um * section.blood + retained_um * section.agent_retention
        absorption = oxy * section.oxygenated_blood + deoxy * section.deoxygenated_blood
        absorption += water * WATER_FRACTION * section.body + agent * 1e-6 / BLOOD_HAEMOGLOBIN_MOL_L * agent_um
        return np.asarray(absorption)

    def compute_pressure(self, component: int, height_mm: float, wavelength_nm: float) -> Array:
        absorption = self.compute_absorption_per_mm(height_mm, wavelength_nm, self._compute_key_time_s(component))
        fluence = solve_fluence(GRID, absorption, self.get_section(height_mm).body, wavelength_nm)
        return np.asarray(absorption * fluence)

    def _compute_key_time_s(self, index: int) -> float:
        return self._simulation.uptake_peak_s * _KEY_FRAME_SCALE * (_KEY_FRAME_RATIO**index - 1)

    def get_ground_truth(self) -> dict[str, Any]:
        (tumour,) = self._anatomy.subcutaneous_tumours
        centre_mm = np.r_[self._scale * (tumour.centre_mm[:2] - self._centre_mm), tumour.centre_mm[2]]
        diameter_mm = tumour.diameter_mm * self._scale ** (2 / 3)
        return {
            "tissues": {name: tissue._asdict() for name, tissue in TISSUES.items()},
            "tumour": {"centre_xyz_mm": centre_mm.round(3).tolist(), "diameter_mm": round(diameter_mm, 3)},
            "agent": {"name": "ICG", "peak_blood_um": _AGENT_UM_PER_UPTAKE * self._simulation.uptake},
        }

    def _build_section(self, height_mm: float) -> CompositionMaps:
        shape = self._anatomy.shape
        if not shape.bottom_mm <= height_mm <= shape.top_mm:
            return CompositionMaps(*np.zeros((4, GRID.pixels, GRID.pixels), np.float32))
        label_grid = PixelGrid(GRID.pixels // _LABEL_STRIDE, GRID.spacing_mm * _LABEL_STRIDE)
        xy_mm = np.stack(np.meshgrid(*label_grid.compute_axes_mm()), axis=-1).reshape(-1, 2)
        points_mm = np.c_[xy_mm / self._scale + self._centre_mm, np.full(len(xy_mm), height_mm)]
        labels = self._anatomy.compute_labels(points_mm)
        labels[self._anatomy.subcutaneous_tumours[0].compute_fraction(points_mm, 0.5) > 0.5] = len(_LABEL_NAMES) - 1
        composition = np.array([_get_composition(name) for name in _LABEL_NAMES])[labels]
        composition[:, :2] *= np.exp(0.15 * self._anatomy.texture.evaluate_at(points_mm)[:, :1])
        depth_mm = self._scale * shape.project_to_wall(points_mm)[0]
        coarse_maps = np.c_[depth_mm, composition].T.reshape(-1, label_grid.pixels, label_grid.pixels)
        coarse_maps = ndimage.gaussian_filter(coarse_maps, 0.7, axes=(1, 2))  # anti-aliases the organs' edges
        depth_mm, *maps = (upsample_image(image, _LABEL_STRIDE) for image in coarse_maps)
        body = np.clip(0.5 + depth_mm / (2 * GRID.spacing_mm), 0, 1)
        return CompositionMaps(body, *(body * self._draw_vessels(np.array(maps), height_mm)))

    def _draw_vessels(self, maps: Array, height_mm: float) -> Array:
        """Blend alternating arteries and veins into the (3, y, x) composition `maps`, in place."""
        points = self._vessel_points * np.exp(0.25j * np.sin(height_mm / 5 + self._vessel_phases))
        heights_mm = np.full(_VESSEL_COUNT, height_mm)
        centres_mm = self._anatomy.trunk.map_from_disc(np.c_[points.real, points.imag], heights_mm)[:, :2]
        axis_mm = GRID.compute_axes_mm()[0]
        for index, (x_mm, y_mm) in enumerate(self._scale * (centres_mm - self._centre_mm)):
            rows, columns = (slice(*np.searchsorted(axis_mm, [mm - 1, mm + 1])) for mm in (y_mm, x_mm))
            depth_mm = self._vessel_radii_mm[index] - np.hypot(axis_mm[columns] - x_mm, axis_mm[rows, None] - y_mm)
            coverage = np.clip(0.5 + depth_mm / (1.5 * GRID.spacing_mm), 0, 1)
            composition = np.reshape(_get_composition("vein" if index % 2 else "artery"), (3, 1, 1))
            maps[:, rows, columns] += coverage * (composition - maps[:, rows, columns])
        return maps


def _get_composition(tissue_name: str) -> tuple[float, float, float]:
    """Return a tissue's values of the last three fields of `CompositionMaps`."""
    blood_fraction, saturation, retention = TISSUES[tissue_name]
    return blood_fraction * saturation, blood_fraction * (1 - saturation), retention
