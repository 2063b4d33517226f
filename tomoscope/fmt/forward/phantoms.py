"""Simulated fluorescent targets: their generation, rasterisation and readings."""

from collections.abc import Sequence

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.core.fmt_simulation import SimulatedTarget
from tomoscope.fmt.forward.body import Body
from tomoscope.fmt.geometry.grid import VoxelGrid

_PAPER_CENTRES_MM = {"case1": ((-3, 0), (3, 0)), "case2": ((0, 0), (0, -6)), "case3": ((5, 3.6), (5, -3.6))}
PAPER_CASES = tuple(_PAPER_CENTRES_MM)
_PAPER_RADIUS_MM = 15
_INTEGRATION_VOXEL_MM = 0.4
_MAX_ATTEMPTS = 200
_MIN_SURFACE_CLEARANCE_MM = 0.7
_MIN_TARGET_GAP_MM = 1.5


def build_paper_targets(case: str, height_mm: float = 7.5) -> tuple[SimulatedTarget, ...]:
    """Return the two cylinders, 3 mm wide and 3 mm tall, of one of the MAP-PGAN paper's cases."""
    return tuple(SimulatedTarget(centre_xyz_mm=(x, y, height_mm), height_mm=3) for x, y in _PAPER_CENTRES_MM[case])


def build_paper_optodes(projection_count: int) -> tuple[Array, Array]:
    """Return the paper's sources and detectors, each (readings, 3): 21 x 7 detectors over 160 degrees per source."""
    source_azimuths_deg, offsets_deg, heights_mm = np.meshgrid(
        np.arange(projection_count) * 360 / projection_count, np.arange(100, 261, 8), np.arange(1.5, 14, 2)
    )

    def build_wall_points(azimuths_deg: Array, z: Array) -> Array:
        azimuths = np.radians(azimuths_deg)
        return np.stack([_PAPER_RADIUS_MM * np.cos(azimuths), _PAPER_RADIUS_MM * np.sin(azimuths), z], -1)

    sources = build_wall_points(source_azimuths_deg, np.full_like(heights_mm, 7.5))
    detectors = build_wall_points(source_azimuths_deg + offsets_deg, heights_mm)
    return sources.reshape(-1, 3), detectors.reshape(-1, 3)


def generate_targets(
    rng: np.random.Generator, body: Body, heights_mm: tuple[float, float], target_count: int, is_phantom: bool = False
) -> tuple[SimulatedTarget, ...]:
    """Generate up to `target_count` separate spheres and tubes, 1.5 to 6 mm wide, by rejection sampling.

    Their yields differ in half of the calls. With `is_phantom`, all are tubes of equal yield.
    """
    lower_mm, upper_mm = (np.r_[corner[:2], z] for corner, z in zip(body.bounds_mm, heights_mm, strict=True))
    median_yield_per_mm = 10 ** rng.uniform(-4, -3)
    median_diameter_mm = np.exp(rng.normal(np.log(3.2), 0.24))
    log_yield_std = 0 if is_phantom else rng.choice([0, 0.4])
    tube_probability = 1 if is_phantom else rng.choice([0.3, 1])
    aspect_ratio = np.exp(rng.normal(0.35, 0.2) if rng.random() < 0.25 else rng.normal(0, 0.1))
    targets: list[SimulatedTarget] = []
    for centre in rng.uniform(lower_mm, upper_mm, (_MAX_ATTEMPTS, 3)):
        if len(targets) == target_count:
            break
        diameter_mm = float(np.clip(median_diameter_mm * np.exp(rng.normal(0, 0.15)), 1.5, 6))
        height_mm = None
        if rng.random() < tube_probability:
            height_mm = float(np.clip(diameter_mm * aspect_ratio * np.exp(rng.normal(0, 0.08)), 1.5, 7.5))
        candidate = SimulatedTarget(
            centre_xyz_mm=tuple(centre),
            diameter_mm=diameter_mm,
            height_mm=height_mm,
            yield_per_mm=median_yield_per_mm * np.exp(log_yield_std * rng.normal()),
        )
        is_inside = body.compute_depth_mm(centre) > compute_half_extent_mm(candidate).max() + _MIN_SURFACE_CLEARANCE_MM
        gaps_mm = (
            np.linalg.norm(centre - target.centre_xyz_mm) - (target.diameter_mm + diameter_mm) / 2 for target in targets
        )
        if is_inside and all(gap_mm > _MIN_TARGET_GAP_MM for gap_mm in gaps_mm):
            targets.append(candidate)
    return tuple(targets)


def compute_half_extent_mm(target: SimulatedTarget) -> Array:
    """Return half of the target's extent along x, y and z."""
    radius_mm = target.diameter_mm / 2
    return np.array([radius_mm, radius_mm, (target.height_mm or target.diameter_mm) / 2])


def compute_occupancy(target: SimulatedTarget, grid: VoxelGrid) -> Array:
    """Return the fraction of each voxel, (z, y, x), that the target occupies, with linear anti-aliasing."""
    z, y, x = (axis - centre for axis, centre in zip(grid.compute_axes(), target.centre_xyz_mm[::-1], strict=True))
    radial_mm = np.hypot(x, y[:, None])
    axial_mm = np.abs(z)[:, None, None]

    def compute_coverage(half_width_mm: float, distance_mm: Array) -> Array:
        return np.clip(0.5 + (half_width_mm - distance_mm) / grid.step_mm, 0, 1)

    radius_mm = target.diameter_mm / 2
    if target.height_mm is None:
        return compute_coverage(radius_mm, np.hypot(radial_mm, axial_mm))
    fractions: Array = compute_coverage(radius_mm, radial_mm) * compute_coverage(target.height_mm / 2, axial_mm)
    return fractions


def rasterise_targets(targets: Sequence[SimulatedTarget], grid: VoxelGrid) -> Array:
    """Return the targets' yield in 1/mm on `grid`, (z, y, x)."""
    volume = np.zeros(grid.shape, np.float32)
    for target in targets:
        slices, subgrid = grid.crop_around(np.array(target.centre_xyz_mm), compute_half_extent_mm(target))
        volume[slices] += target.yield_per_mm * compute_occupancy(target, subgrid)
    return volume


def simulate_fluorescence(body: Body, sources: Array, detectors: Array, targets: Sequence[SimulatedTarget]) -> Array:
    """Return the fluorescence readings, (pairs,). Each target is integrated on a separate fine grid."""
    fluorescence = np.zeros(len(sources))
    for target in targets:
        centre = np.array(target.centre_xyz_mm)
        half_extent_mm = compute_half_extent_mm(target) + _INTEGRATION_VOXEL_MM / 2
        grid = VoxelGrid.from_bounds(centre - half_extent_mm, centre + half_extent_mm, _INTEGRATION_VOXEL_MM)
        yield_per_mm = rasterise_targets([target], grid) * (body.compute_depth_mm(grid.compute_points()) > 0)
        fluorescence += body.compute_fluorescence(sources, detectors, grid, yield_per_mm)
    return fluorescence
