"""Draws the bodies and optode layouts that MAP-PGAN trains on, for any rig or for one profile."""

from dataclasses import dataclass, replace
from typing import Annotated, Self

import numpy as np
from pydantic import Field

from tomoscope.core.arrays import Array
from tomoscope.core.errors import InputError
from tomoscope.core.instrument.profile import FmtProfile, load_profile
from tomoscope.core.record import Record
from tomoscope.fmt.forward.anatomy import generate_mouse
from tomoscope.fmt.forward.body import Body, Optics
from tomoscope.fmt.forward.camera import get_camera_view
from tomoscope.fmt.forward.cylinder import Cylinder
from tomoscope.fmt.inverse.absorption import fit_absorption_map
from tomoscope.training.fmt.examples import OptodeLayout, TrainingRig

_PERCENT_BY_PROJECTION_COUNT = {3: 46, 4: 10, 5: 6, 6: 15, 8: 6, 10: 9, 12: 4, 18: 3, 36: 1}
_END_MARGIN_MM = 1.2  # between a detector and the body's top or bottom
_Diameter = Annotated[float, Field(ge=10, le=80)]
_Absorption = Annotated[float, Field(gt=0, le=0.3)]


class BodyDistribution(Record):
    diameter_mm: tuple[_Diameter, _Diameter] = (18, 32)
    mua_per_mm: tuple[_Absorption, _Absorption] = (0.001, 0.04)
    mice: float = Field(0.3, ge=0, le=1, description="Fraction that are mice with organs; the rest are cylinders")


@dataclass(frozen=True)
class RigSampler:
    bodies: BodyDistribution
    profile: FmtProfile | None = None

    @classmethod
    def from_profile_name(cls, bodies: BodyDistribution, name: str | None) -> Self:
        profile = None if name is None else load_profile(name)
        if profile is not None and not isinstance(profile, FmtProfile):
            raise InputError(f"MAP-PGAN trains for an FMT rig, and {name} is not one.")
        return cls(bodies, profile)

    def extend_range(self, previous_range: dict[str, list[float]]) -> dict[str, list[float]]:
        """Return the [minimum, maximum] of each property, over `previous_range` and this sampler's rigs."""
        sampled_values = {
            "projections": [self.profile.protocol.projections] if self.profile else list(_PERCENT_BY_PROJECTION_COUNT),
            "diameter_mm": self.bodies.diameter_mm,
            "mua_per_mm": self.bodies.mua_per_mm,
        }
        combined_values = {name: [*values, *previous_range.get(name, [])] for name, values in sampled_values.items()}
        return {name: [min(values), max(values)] for name, values in combined_values.items()}

    def draw_rig(self, rng: np.random.Generator, projection_count: int | None = None) -> TrainingRig:
        """Draw a mouse with a fitted absorption map, or a cylinder with perturbed optics, and its optode layout."""
        has_animals = self.profile is None or self.profile.sample.shape != "cylinder"
        if has_animals and rng.random() < self.bodies.mice:
            mouse = generate_mouse(rng)
            layout = self._sample_layout(rng, mouse.assumed_body, mouse.body, projection_count)
            excitation = mouse.body.compute_excitation(layout.true_sources_mm, layout.true_detectors_mm).clip(1e-20)
            fitted_body = fit_absorption_map(mouse.assumed_body, layout.sources_mm, layout.detectors_mm, excitation)
            return TrainingRig(fitted_body, mouse.body, layout, mouse.compute_autofluorescence)
        assumed_body = self._sample_cylinder(rng)
        true_body = _perturb_optics(rng, assumed_body)
        return TrainingRig(assumed_body, true_body, self._sample_layout(rng, assumed_body, true_body, projection_count))

    def _sample_layout(
        self, rng: np.random.Generator, assumed_body: Body, true_body: Body, projection_count: int | None
    ) -> OptodeLayout:
        if self.profile is None:
            return _sample_random_layout(rng, assumed_body, true_body, projection_count)
        return _build_camera_layout(self.profile, assumed_body)

    def _sample_cylinder(self, rng: np.random.Generator) -> Cylinder:
        mua_per_mm = np.exp(rng.uniform(*np.log(self.bodies.mua_per_mm)))
        optics = Optics(mua_per_mm, np.exp(rng.uniform(-0.35, 0.4)), rng.uniform(1.33, 1.42))
        height_mm = rng.uniform(12, 20) if rng.random() < 0.6 else rng.uniform(20, 80)
        if self.profile is not None:
            height_mm = max(height_mm, self.profile.geometry.source_height_mm + 5)
        min_diameter_mm, max_diameter_mm = self.bodies.diameter_mm
        diameter_mm = max_diameter_mm - (max_diameter_mm - min_diameter_mm) * rng.random() ** 1.6
        return Cylinder(diameter_mm, height_mm, optics)


def _perturb_optics(rng: np.random.Generator, body: Cylinder) -> Cylinder:
    """Change mua by up to 50% or 0.008/mm, and musp by up to 15%. Half of the draws scale both errors by 0.15."""
    error_scale = rng.choice([0.15, 1])
    max_mua_error = min(0.5, 0.008 / body.optics.mua_per_mm)
    mua_per_mm = body.optics.mua_per_mm * (1 + error_scale * rng.uniform(-max_mua_error, max_mua_error))
    musp_per_mm = body.optics.musp_per_mm * (1 + error_scale * rng.uniform(-0.15, 0.15))
    return replace(body, optics=replace(body.optics, mua_per_mm=mua_per_mm, musp_per_mm=musp_per_mm))


def _build_camera_layout(profile: FmtProfile, body: Body) -> OptodeLayout:
    """Return the surface patches that the profile's camera observes, without geometry errors."""
    geometry, projection_count = profile.geometry, profile.protocol.projections
    image_shape = (round(geometry.base_row) + 1, round(2 * geometry.axis_column) + 1)
    views = [
        get_camera_view(body, geometry, 360 * index / projection_count, image_shape)
        for index in range(projection_count)
    ]
    sources_mm, detectors_mm = np.hsplit(np.concatenate([patches.pairs for patches in views]), 2)
    first_pixels = np.concatenate([patches.pixels[patches.patch_starts] for patches in views])
    image_positions_mm = np.c_[*np.unravel_index(first_pixels, image_shape)] * geometry.pixel_mm
    return OptodeLayout(sources_mm, detectors_mm, sources_mm, detectors_mm, image_positions_mm)


def _sample_random_layout(
    rng: np.random.Generator, assumed_body: Body, true_body: Body, projection_count: int | None
) -> OptodeLayout:
    """Sample uniform or jittered angles and a detector grid, with small errors in the axis and the laser spot."""
    probabilities = np.array(list(_PERCENT_BY_PROJECTION_COUNT.values())) / 100
    angle_count = projection_count or int(rng.choice(list(_PERCENT_BY_PROJECTION_COUNT), p=probabilities))
    start_turns = rng.random()
    jitter = rng.choice([0, 0, 0.6]) * rng.random(angle_count)
    azimuths_rad = 2 * np.pi * (start_turns + (np.arange(angle_count) + jitter) / angle_count)
    bottom_mm, top_mm = (corner[2] for corner in assumed_body.bounds_mm)
    laser_height_mm = (bottom_mm + top_mm) / 2 + rng.uniform(-0.12, 0.12) * min(top_mm - bottom_mm, 30)
    pitch_mm = 2.0 if angle_count <= 6 and rng.random() < 0.8 else rng.uniform(2, 3) * max(angle_count / 10, 1) ** 0.5
    rows_per_side = int(rng.uniform(5.5, 11) / pitch_mm)
    heights_mm = laser_height_mm + pitch_mm * np.arange(-rows_per_side, rows_per_side + 1)
    heights_mm = heights_mm[(heights_mm > bottom_mm + _END_MARGIN_MM) & (heights_mm < top_mm - _END_MARGIN_MM)]
    max_view_angle_rad = np.radians(rng.uniform(66, 81))
    axis_error_mm = rng.normal(0, 0.04)
    spot_offset_mm, spot_height_error_mm = rng.normal(0, 0.1, 2)

    def build_projection_table(azimuth_rad: float) -> Array:
        """Return (readings, 14): the columns of OptodeLayout's fields, with NaN where a ray misses a body."""
        camera_rad = azimuth_rad + np.pi
        left_mm, right_mm = (edge[:, None] for edge in assumed_body.compute_edges_mm(camera_rad, heights_mm))
        widths_mm = right_mm - left_mm
        column_count = round(max_view_angle_rad * widths_mm.mean() / pitch_mm) + 1
        view_angles_rad = np.linspace(-max_view_angle_rad, max_view_angle_rad, column_count)
        across_mm = ((left_mm + right_mm) / 2 + widths_mm / 2 * np.sin(view_angles_rad)).ravel()
        z_mm = np.repeat(heights_mm, column_count)
        ones = np.ones_like(z_mm)
        table: Array = np.c_[
            assumed_body.intersect_rays(azimuth_rad, 0 * ones, laser_height_mm * ones)[0],
            assumed_body.intersect_rays(camera_rad, across_mm, z_mm)[0],
            true_body.intersect_rays(
                azimuth_rad, spot_offset_mm * ones, (laser_height_mm + spot_height_error_mm) * ones
            )[0],
            true_body.intersect_rays(camera_rad, across_mm + axis_error_mm, z_mm)[0],
            np.tile(view_angles_rad * widths_mm.mean() / 2, len(heights_mm)),
            z_mm,
        ]
        return table

    table = np.concatenate([build_projection_table(azimuth_rad) for azimuth_rad in azimuths_rad])
    return OptodeLayout(*np.split(table[np.isfinite(table).all(1)], [3, 6, 9, 12], axis=1))
