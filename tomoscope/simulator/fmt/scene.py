"""Renders the light that leaves a fluorescent sample onto the camera's pixels."""

from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from scipy.ndimage import map_coordinates

from tomoscope.core.arrays import Array
from tomoscope.core.errors import InputError
from tomoscope.core.fmt_simulation import Dose, FmtSimulation, SimulatedDye, SimulatedTarget, Targets
from tomoscope.core.instrument.geometry import CameraGeometry
from tomoscope.core.sample import Sample
from tomoscope.fmt.forward.anatomy import generate_mouse, generate_tube_targets
from tomoscope.fmt.forward.body import Body
from tomoscope.fmt.forward.body_factory import build_body, get_bulk_optics, select_dye
from tomoscope.fmt.forward.camera import locate_beam_entry
from tomoscope.fmt.forward.fem import MeshedBody
from tomoscope.fmt.forward.phantoms import build_paper_targets, generate_targets, simulate_fluorescence
from tomoscope.fmt.geometry.grid import VoxelGrid
from tomoscope.simulator.fmt.mouse import InjectedMouse

_PHOTONS_PER_S = 8.5e10  # on a pixel of 0.08 mm, for 1 mW and unit fluence; includes the lens's aperture
_NODE_SPACING_MM = 1.5  # of the surface points where the light is computed; a cubic spline interpolates
_HALF_HEIGHT_MM = 18.0  # of the rendered region, which is centred on the laser
_MESH_SPACING_MM, _BACKGROUND_VOXEL_MM = 1.05, 0.8  # finer than the reconstruction's


class _SceneDye(NamedTuple):
    targets: tuple[SimulatedTarget, ...]
    dose: Dose
    weight: float  # the fraction of its signal that the scene's channel receives


class FmtScene:
    """The true sample and geometry, which differ slightly from those in the profile and the sample file.

    A scene is the view through one channel: that of `dye`, or else the profile's own laser and filters.
    """

    def __init__(
        self,
        simulation: FmtSimulation,
        sample: Sample,
        geometry: CameraGeometry,
        shape: tuple[int, int],
        dye: str | None = None,
    ) -> None:
        sample = select_dye(sample, dye)
        rng = np.random.default_rng([simulation.seed, 1])
        self.simulation, self.shape = simulation, shape
        self.geometry = _perturb_geometry(geometry, simulation)
        mua_factor, musp_factor = 1 + simulation.optics_error * rng.uniform(-1, 1, 2)
        optics = {"mua_per_mm": sample.mua_per_mm * mua_factor, "musp_per_mm": sample.musp_per_mm * musp_factor}
        sample = sample.model_copy(update=optics)
        is_mouse, is_injected = sample.shape == "silhouettes", simulation.is_injected
        self.mouse = generate_mouse(rng, get_bulk_optics(sample)) if is_mouse and not is_injected else None
        self.injected_mouse = InjectedMouse(simulation, get_bulk_optics(sample)) if is_mouse and is_injected else None
        if self.injected_mouse:
            self.body: Body = self.injected_mouse.body
        else:
            body = self.mouse.body if self.mouse else build_body(sample)
            self.body = replace(body, step_mm=_MESH_SPACING_MM) if isinstance(body, MeshedBody) else body
        self._is_baseline = sample.is_baseline
        self._nominal_height_mm = geometry.source_height_mm
        contents: list[tuple[str | None, SimulatedDye]] = [
            (None, SimulatedDye(targets=simulation.targets, dose=simulation.dose or "none")),
            *simulation.dyes.items(),
        ]
        self._dyes = {
            name: _SceneDye(
                self._create_targets(rng, content.targets, geometry.source_height_mm),
                content.dose,
                1.0 if name is None or name == dye else simulation.crosstalk.get(name, 0.0),
            )
            for name, content in contents
        }
        self.targets = self._dyes[None].targets
        self._pixel_lateral_mm, self._pixel_height_mm = self.geometry.convert_to_millimetres(*np.indices(shape))
        self._get_images = lru_cache(maxsize=40)(self._render_images)
        self._get_background = lru_cache(maxsize=2)(self._build_background)

    def render_light(
        self, angle_deg: float, time_s: float = 0.0, height_mm: float | None = None
    ) -> tuple[Array, Array]:
        """Return excitation and fluorescence (rows, columns), in photons/s for 1 mW, before any filter.

        `time_s` counts from the injection. `height_mm` is the linear stage's height, if the rig has one.
        """
        travel_mm = 0.0 if height_mm is None else round(height_mm - self._nominal_height_mm, 3)
        excitation, dye, background = self._get_images(round(angle_deg % 360, 3), travel_mm)
        return excitation, dye * np.float32(self._compute_dye_fraction(time_s)) + background

    def render_silhouette(self, angle_deg: float) -> Array:
        """Return the fraction of the backlight that reaches each pixel (rows, columns)."""
        lateral_mm, height_mm = self._pixel_lateral_mm, self._pixel_height_mm
        left_mm, right_mm = self._get_outline_mm(angle_deg, height_mm)
        lower_mm, upper_mm = self.body.bounds_mm
        margins = lateral_mm - left_mm, right_mm - lateral_mm, height_mm - lower_mm[2], upper_mm[2] - height_mm
        coverages = [np.clip(0.5 + margin / self.geometry.pixel_mm, 0, 1) for margin in margins]
        return np.asarray(1 - np.prod(coverages, 0), np.float32)

    def get_ground_truth(self) -> dict[str, Any]:
        """The amounts in tumours and organs are those at `simulation.since_injection_s`."""
        is_mouse = self.mouse or self.injected_mouse
        return {
            **self._describe_dye(self._dyes[None]),
            "dyes": {name: self._describe_dye(dye) for name, dye in self._dyes.items() if name},
            "background_per_mm": self.simulation.background_per_mm,
            "autofluorescence_per_mm": self.simulation.autofluorescence_per_mm if is_mouse else 0.0,
            "geometry": self.geometry.model_dump(mode="json"),
            "mua_per_mm": self.body.optics.mua_per_mm,
            "musp_per_mm": self.body.optics.musp_per_mm,
        }

    def _compute_dye_fraction(self, time_s: float) -> float:
        return 0.0 if self._is_baseline else self.simulation.compute_dye_fraction(time_s)

    def _describe_dye(self, dye: _SceneDye) -> dict[str, Any]:
        description = {"targets": [target.model_dump(mode="json") for target in dye.targets]}
        if self.injected_mouse is None:
            return description
        dose_fraction = self._compute_dye_fraction(self.simulation.since_injection_s)
        return description | self.injected_mouse.describe_dose(dye.dose, dose_fraction)

    def _create_targets(
        self, rng: np.random.Generator, specification: Targets, height_mm: float
    ) -> tuple[SimulatedTarget, ...]:
        if specification == "none":
            return ()
        if specification == "tubes":
            return generate_tube_targets(rng, self.body, height_mm)
        if specification == "random":
            return generate_targets(rng, self.body, (height_mm - 3, height_mm + 3), int(rng.integers(1, 4)))
        targets = build_paper_targets(specification, height_mm) if isinstance(specification, str) else specification
        for target in targets:
            if self.body.compute_depth_mm(np.array(target.centre_xyz_mm)) <= 0:
                raise InputError(f"The simulated target at {target.centre_xyz_mm} mm lies outside the sample.")
        return targets

    def _get_outline_mm(self, angle_deg: float, height_mm: Array) -> tuple[Array, Array]:
        """Return the lateral coordinates of the body's left and right edges at each `height_mm`."""
        return self.body.compute_edges_mm(self.geometry.compute_azimuth_rad(angle_deg) + np.pi, height_mm)

    def _get_height_range_mm(self, source_mm: float) -> tuple[float, float]:
        """Return the bottom and top of the part of the body that is rendered with the laser at `source_mm`."""
        lower_mm, upper_mm = self.body.bounds_mm
        return max(lower_mm[2], source_mm - _HALF_HEIGHT_MM), min(upper_mm[2], source_mm + _HALF_HEIGHT_MM)

    @cached_property
    def _nodal_amounts(self) -> Array:
        """The injected mouse's dye and autofluorescence weighted for this channel, (nodes, 2), in mm²."""
        mouse = self.injected_mouse
        assert mouse is not None
        dose_mm2 = sum(dye.weight * mouse.compute_dose_loads(dye.dose) for dye in self._dyes.values())
        return np.asarray(np.c_[dose_mm2, mouse.compute_autofluorescence_loads()], np.float32)

    def _build_background(self, source_mm: float) -> tuple[VoxelGrid, Array]:
        """Return the grid and the constant fluorescence yield (1/mm) around the laser's height."""
        lower_mm, upper_mm = self.body.bounds_mm
        bottom_mm, top_mm = self._get_height_range_mm(source_mm)
        grid = VoxelGrid.from_bounds(np.r_[lower_mm[:2], bottom_mm], np.r_[upper_mm[:2], top_mm], _BACKGROUND_VOXEL_MM)
        coverage = np.clip(0.5 + self.body.compute_depth_mm(grid.compute_points()) / _BACKGROUND_VOXEL_MM, 0, 1)
        background_yield = self.simulation.background_per_mm * coverage
        if self.mouse:
            background_yield += self.simulation.autofluorescence_per_mm * self.mouse.compute_autofluorescence(grid)
        return grid, background_yield

    def _render_images(self, angle_deg: float, travel_mm: float) -> tuple[Array, ...]:
        """Return the images (rows, columns) of the excitation, the dye and the background, in photons/s for 1 mW.

        The surface is Lambertian. Fluence is computed at surface nodes, and its logarithm is interpolated to pixels.
        """
        body, geometry = self.body, self.geometry
        geometry = geometry.model_copy(update={"source_height_mm": geometry.source_height_mm + travel_mm})
        source_mm = locate_beam_entry(body, geometry, angle_deg)
        bottom_mm, top_mm = self._get_height_range_mm(geometry.source_height_mm)
        bottom_mm, top_mm = bottom_mm + 0.01, top_mm - 0.01
        node_heights_mm = np.linspace(bottom_mm, top_mm, round((top_mm - bottom_mm) / _NODE_SPACING_MM) + 1)

        # Nodes are uniform in height, and in the angle around an ellipse that spans the outline at that height.
        left_mm, right_mm = self._get_outline_mm(angle_deg, node_heights_mm)
        centres_mm = (left_mm + right_mm) / 2
        half_widths_mm = (right_mm - left_mm) / 2 - 1e-3
        node_angles = np.linspace(-np.pi / 2, np.pi / 2, round(np.pi * half_widths_mm.max() / _NODE_SPACING_MM) + 1)
        node_lateral_mm = centres_mm[:, None] + half_widths_mm[:, None] * np.sin(node_angles)
        node_shape = node_lateral_mm.shape
        azimuth = geometry.compute_azimuth_rad(angle_deg) + np.pi
        nodes = body.intersect_rays(azimuth, node_lateral_mm, np.broadcast_to(node_heights_mm[:, None], node_shape))[0]
        fluences = self._compute_fluences(source_mm, nodes.reshape(-1, 3))

        lateral_mm, height_mm = self._pixel_lateral_mm, self._pixel_height_mm
        left_mm, right_mm = self._get_outline_mm(angle_deg, height_mm)
        is_on_body = (height_mm > bottom_mm) & (height_mm < top_mm) & (lateral_mm > left_mm) & (lateral_mm < right_mm)
        lateral_mm, height_mm = lateral_mm[is_on_body], height_mm[is_on_body]
        offset_mm = lateral_mm - np.interp(height_mm, node_heights_mm, centres_mm)
        sine = offset_mm / np.interp(height_mm, node_heights_mm, half_widths_mm)
        node_row = (height_mm - bottom_mm) / (top_mm - bottom_mm) * (len(node_heights_mm) - 1)
        node_column = (np.arcsin(sine.clip(-1, 1)) / np.pi + 0.5) * (len(node_angles) - 1)
        images = np.zeros((3, *self.shape), np.float32)
        for image, fluence in zip(images, fluences, strict=True):
            if fluence.any():
                log_fluence = np.log(np.maximum(fluence, 1e-7 * fluence.max())).reshape(node_shape)
                padded = np.pad(log_fluence, 2, "reflect", reflect_type="odd")
                image[is_on_body] = np.exp(map_coordinates(padded, [node_row + 2, node_column + 2], mode="nearest"))
        return tuple(images * np.float32(_PHOTONS_PER_S * (geometry.pixel_mm / 0.08) ** 2))

    def _compute_fluences(self, source_mm: Array, nodes_mm: Array) -> tuple[Array, Array, Array]:
        """Return the excitation, dye and background fluence (nodes,) at the surface points `nodes_mm` (nodes, 3)."""
        body = self.body
        sources_mm = np.broadcast_to(source_mm, nodes_mm.shape)
        if self.injected_mouse:
            excitation, dye, background = self.injected_mouse.compute_fluences(source_mm, nodes_mm, self._nodal_amounts)
        else:
            excitation = body.compute_excitation(sources_mm, nodes_mm)
            dye, background = np.zeros((2, len(nodes_mm)))
        for targets, _, weight in self._dyes.values():
            dye += weight * simulate_fluorescence(body, sources_mm, nodes_mm, targets)
        if self.simulation.background_per_mm or self.mouse:
            background += body.compute_fluorescence(sources_mm, nodes_mm, *self._get_background(source_mm[2]))
        return excitation, dye, background


def _perturb_geometry(geometry: CameraGeometry, simulation: FmtSimulation) -> CameraGeometry:
    """Add uniform errors within `simulation.geometry_errors`, drawn from `simulation.rig_seed`."""
    errors, rng = simulation.geometry_errors, np.random.default_rng([simulation.rig_seed, 2])
    axis, tilt, scale, spot_lateral, spot_vertical = rng.uniform(-1, 1, 5)
    return geometry.copy_with(
        axis_column=geometry.axis_column + (axis * errors.axis_mm + errors.axis_moved_mm) / geometry.pixel_mm,
        tilt_deg=geometry.tilt_deg + tilt * errors.tilt_deg,
        pixel_mm=geometry.pixel_mm * (1 + scale * errors.scale),
        source_offset_mm=geometry.source_offset_mm + spot_lateral * errors.spot_mm,
        source_height_mm=geometry.source_height_mm + spot_vertical * errors.spot_mm,
    )
