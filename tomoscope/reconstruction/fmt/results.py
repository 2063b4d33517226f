"""Builds a `Result` from an FMT method's image."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.core.instrument.calibration import convert_to_picomoles
from tomoscope.core.result import MEASURED_HALF_HEIGHT_MM, OrganAmount, Result, Target
from tomoscope.fmt.forward.body_factory import StageLabels
from tomoscope.fmt.forward.fem import find_nearest_voxels
from tomoscope.fmt.geometry.grid import VoxelGrid, sum_pool_volume, upsample_volume
from tomoscope.reconstruction.fmt.diagnostics import FitStatistics, diagnose_fit
from tomoscope.reconstruction.fmt.measurements import FmtMeasurements
from tomoscope.reconstruction.fmt.options import FmtOptions

_MIN_ORGAN_MEASURED_FRACTION = 0.5


def build_result(
    measurements: FmtMeasurements,
    options: FmtOptions,
    method: str,
    image: Array,
    grid: VoxelGrid,
    targets: Iterable[Target],
    uncertainty: Array | None = None,
) -> Result:
    """Build the result of a method that solves `measurements.problem`, on its grid or an integer refinement of it."""
    problem = measurements.problem
    refinement = round(problem.operator.grid.step_mm / grid.step_mm)
    residual = problem.compute_relative_residual(sum_pool_volume(image, refinement) * grid.step_mm**3)
    signal_to_noise = float(np.sqrt(np.mean((problem.ratios / problem.noise) ** 2)))
    statistics = FitStatistics(residual, residual * signal_to_noise, float(problem.excitation_misfit.std()))
    body_mask = upsample_volume(problem.operator.depth_mm > 0, refinement)
    return assemble_result(measurements, options, method, image, grid, body_mask, statistics, targets, uncertainty)


def assemble_result(
    measurements: FmtMeasurements,
    options: FmtOptions,
    method: str,
    image: Array,
    grid: VoxelGrid,
    body_mask: Array,
    statistics: FitStatistics,
    targets: Iterable[Target],
    uncertainty: Array | None,
) -> Result:
    """Add the measured band, the dye amounts, the organs and the notes to a (z, y, x) `image` of yield in 1/mm."""
    is_measured_layer = is_measured_height(measurements, grid.compute_axes()[0])
    measured_targets = (
        target for target in targets if is_measured_height(measurements, np.array(target.centre_xyz_mm[2]))
    )
    result = Result(
        image=image.astype(np.float32, copy=False),
        origin_mm=grid.origin_mm,
        spacing_mm=(grid.step_mm,) * 3,
        method=method,
        unit="1/mm",
        options=resolve_options(measurements, options),
        targets=tuple(_add_picomoles(measurements, target) for target in measured_targets),
        notes=(*measurements.notes, *diagnose_fit(measurements, statistics)),
        body=body_mask,
        compute_residual=lambda: statistics.residual,
        modality="fmt",
        component=measurements.dye,
        measured=None if is_measured_layer.all() else is_measured_layer[:, None, None] & np.ones(grid.shape, bool),
        uncertainty=None if uncertainty is None else uncertainty.astype(np.float32, copy=False),
    )
    return _add_organs(measurements, result, grid)


def is_measured_height(measurements: FmtMeasurements, heights_mm: Array) -> Array:
    """Return where the readings support an image: near the sources' heights in an animal, and anywhere in a phantom."""
    distances_mm = np.abs(heights_mm[..., None] - np.unique(measurements.readings.sources_mm[:, 2])).min(-1)
    return np.asarray(distances_mm <= (MEASURED_HALF_HEIGHT_MM if measurements.body.is_animal else np.inf))


def sample_label_indices(labels: StageLabels, grid: VoxelGrid) -> Array:
    """Return the (z, y, x) index into `labels.values` at each voxel of `grid`. Beyond the labels' box is air."""
    points_mm = grid.compute_points()
    is_in_box = (np.abs(2 * labels.grid.convert_to_indices(points_mm) + 1 - labels.grid.shape) < labels.grid.shape).all(
        -1
    )
    return np.asarray(labels.indices.take(find_nearest_voxels(labels.grid, points_mm)) * is_in_box)


def resolve_options(measurements: FmtMeasurements, options: FmtOptions) -> dict[str, Any]:
    """Return `options` as JSON values, with the projection count and the sample that were used."""
    resolved = options.model_dump(mode="json", exclude={"method", "sample", "device"}, exclude_none=True)
    resolved["projections"] = measurements.projection_count
    if options.sample is not None:
        resolved["sample"] = measurements.sample.model_dump(mode="json")
    return resolved


def _add_organs(measurements: FmtMeasurements, result: Result, grid: VoxelGrid) -> Result:
    """Add the sample's labels, and the dye in the measured part of each."""
    labels = measurements.labels
    if labels is None or len(labels.values) <= 2:  # air and one label are only a mask
        return result
    indices, organs = sample_label_indices(labels, grid), []
    volumes_mm3 = np.bincount(labels.indices.ravel(), minlength=len(labels.values)) * labels.grid.step_mm**3
    label_heights_mm = labels.grid.compute_axes()[0]
    is_in_image = np.abs(label_heights_mm - grid.compute_axes()[0].mean()) < grid.shape[0] * grid.step_mm / 2
    measured_indices = labels.indices[is_measured_height(measurements, label_heights_mm) & is_in_image]
    measured_mm3 = np.bincount(measured_indices.ravel(), minlength=len(labels.values)) * labels.grid.step_mm**3
    for index in np.flatnonzero(volumes_mm3[1:]) + 1:
        organ = OrganAmount(
            label=labels.values[index],
            name=labels.names[index],
            volume_mm3=volumes_mm3[index],
            measured_fraction=measured_mm3[index] / volumes_mm3[index],
        )
        mask = (indices == index) & (True if result.measured is None else result.measured)
        if organ.measured_fraction >= _MIN_ORGAN_MEASURED_FRACTION and mask.any():
            amount_mm2 = float(result.image[mask].sum()) * grid.step_mm**3
            organ = organ.copy_with(amount_mm2=amount_mm2, amount_interval_mm2=result.compute_total_interval(mask))
        organs.append(_add_picomoles(measurements, organ))
    return replace(result, labels=np.take(labels.values, indices).astype(np.int32), organs=tuple(organs))


def _add_picomoles[T: (Target, OrganAmount)](measurements: FmtMeasurements, region: T) -> T:
    """Set `pmol` and its interval, if the sample's probe is calibrated."""
    pmol_per_mm2 = convert_to_picomoles(1.0, measurements.calibration, measurements.sample.probe)
    if pmol_per_mm2 is None or region.amount_mm2 is None:
        return region
    interval = region.amount_interval_mm2 and tuple(pmol_per_mm2 * bound for bound in region.amount_interval_mm2)
    return region.copy_with(pmol=pmol_per_mm2 * region.amount_mm2, pmol_interval=interval)
