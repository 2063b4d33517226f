"""The inverse problem for distributed dye, and the conversion of its solutions into results."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.ndimage import zoom
from torch import Tensor

from tomoscope.core.arrays import Array
from tomoscope.core.result import Result, Target
from tomoscope.fmt.forward.body import Body
from tomoscope.fmt.forward.fem import MeshedBody
from tomoscope.fmt.geometry.grid import VoxelGrid, sum_pool_volume, upsample_volume
from tomoscope.fmt.geometry.shape import AZIMUTHS, Shape
from tomoscope.fmt.inverse.operator import check_optodes
from tomoscope.fmt.tissue.layout import MAX_SEGMENTS, Segmentation, build_grid, build_layout, resample_readings
from tomoscope.fmt.tissue.operator import TissueOperator
from tomoscope.models.weights import select_device
from tomoscope.reconstruction.fmt.diagnostics import FitStatistics
from tomoscope.reconstruction.fmt.measurements import FmtMeasurements
from tomoscope.reconstruction.fmt.options import FmtOptions
from tomoscope.reconstruction.fmt.results import assemble_result, sample_label_indices

_SUBVOXEL_COUNT = 8


@dataclass(frozen=True, eq=False)
class TissueProblem:
    """One scan's operator and readings, as a batch of one. Results are on a grid twice as fine as `grid`."""

    measurements: FmtMeasurements
    grid: VoxelGrid
    operator: TissueOperator
    born_ratios: Tensor  # (1, 1, readings)

    @cached_property
    def body_mask(self) -> Array:
        """The voxels of the fine grid that are inside the body."""
        return np.asarray(self.measurements.body.compute_depth_mm(self.grid.refine_twofold().compute_points()) > 0)

    def refine_volume(self, volume: Tensor) -> Array:
        """Interpolate a non-negative (z, y, x) volume to the fine grid by cubic splines, and keep its sum."""
        coarse = volume.cpu().numpy()
        fine = zoom(coarse, 2, order=3, grid_mode=True, mode="nearest").clip(0) * upsample_volume(coarse > 0, 2)
        return np.asarray(fine * (_SUBVOXEL_COUNT * coarse.sum() / max(fine.sum(), np.finfo(np.float32).tiny)))

    def compute_fit_statistics(self, image: Tensor) -> FitStatistics:
        """Compare the readings with those of a (z, y, x) yield in 1/mm. Each is weighted by its inverse variance."""
        operator = self.operator
        readings = operator.compute_apparent_yield(self.born_ratios).double()
        weights = operator.weights / operator.weights.sum()
        norm = (weights * readings**2).sum().sqrt().clamp(min=1e-300)
        residual = (weights * (readings - operator.apply_forward(image[None, None])) ** 2).sum().sqrt() / norm
        # The noise is what a nearly unregularised linear fit leaves, since only noise is rough enough to escape it.
        flexible_fit = operator.posterior.compute_means(readings.float())[:, :, -1] * operator.body_fraction
        noise = (weights * (readings - operator.apply_forward(flexible_fit)) ** 2).sum().sqrt() / norm
        excitation_misfit = (weights * operator.excitation_misfit**2).sum().sqrt()
        return FitStatistics(residual.item(), (residual / noise.clamp(min=1e-9)).item(), excitation_misfit.item())

    def build_result(
        self,
        options: FmtOptions,
        method: str,
        image: Tensor,
        targets: Iterable[Target] = (),
        uncertainty: Tensor | None = None,
    ) -> Result:
        """`image` and `uncertainty` are (z, y, x) on `grid`, in 1/mm."""
        return assemble_result(
            self.measurements,
            options,
            method,
            self.refine_volume(image),
            self.grid.refine_twofold(),
            self.body_mask,
            self.compute_fit_statistics(image),
            targets,
            None if uncertainty is None else self.refine_volume(uncertainty),
        )


def build_tissue_problem(measurements: FmtMeasurements, device: str | None) -> TissueProblem:
    """Solve the light transport, fit the absorption to the excitation, and factorise the posterior."""
    body, readings = measurements.body, measurements.readings
    check_optodes(body, np.r_[readings.sources_mm, readings.detectors_mm])
    shape = _get_shape(body)
    grid = build_grid(shape, readings.sources_mm[:, 2])
    rows = resample_readings(readings, shape, grid.step_mm)
    coefficients_per_mm = None
    if isinstance(body, MeshedBody) and body.tissues is not None:
        fine_coefficients = body.tissues.sample_coefficients(grid.refine_twofold().compute_points())
        coefficients_per_mm = np.array([sum_pool_volume(volume, 2) for volume in fine_coefficients]) / _SUBVOXEL_COUNT
    layout = build_layout(shape, grid, body.optics, rows, coefficients_per_mm, _build_segmentation(measurements, grid))
    excitation, born_ratios = (
        torch.tensor(values[None], dtype=torch.float32, device=select_device(device))
        for values in (rows.excitation / rows.excitation.max(), rows.born_ratios)
    )
    return TissueProblem(measurements, grid, TissueOperator([layout], excitation), born_ratios[None])


def _get_shape(body: Body) -> Shape:
    if isinstance(body, MeshedBody):
        return body.shape
    lower_mm, upper_mm = body.bounds_mm  # of a cylinder
    contour_count = round(upper_mm[2] - lower_mm[2]) + 1
    radii_mm = np.full((contour_count, len(AZIMUTHS)), upper_mm[0])
    return Shape(float(lower_mm[2]), float(upper_mm[2]), np.zeros((contour_count, 2)), radii_mm)


def _build_segmentation(measurements: FmtMeasurements, grid: VoxelGrid) -> Segmentation | None:
    """Return the largest labels in the box, except the one that holds the skin: it is the unsegmented tissue."""
    labels = measurements.labels
    if labels is None:
        return None
    fine_grid = grid.refine_twofold()
    indices = sample_label_indices(labels, fine_grid)
    depth_mm = measurements.body.compute_depth_mm(fine_grid.compute_points())
    counts = np.bincount(indices[depth_mm > 0], minlength=len(labels.names))
    skin_counts = np.bincount(indices[(depth_mm > 0) & (depth_mm < 2 * grid.step_mm)], minlength=len(counts))
    counts[0] = counts[1 + skin_counts[1:].argmax()] = 0
    selected = [index for index in np.argsort(-counts)[:MAX_SEGMENTS] if counts[index]]
    if not selected:
        return None
    fractions = np.array([sum_pool_volume(indices == index, 2) for index in selected]) / _SUBVOXEL_COUNT
    return Segmentation(fractions, tuple(labels.names[index] for index in selected))
