"""What all PAT methods share: the back-projection backend, the residual and the assembly of a `Result`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.core.notes import Note
from tomoscope.core.result import Result
from tomoscope.pat.classical.model_based import SignalModel
from tomoscope.pat.projector import PixelGrid, Projector
from tomoscope.pat.view import ArrayView, BackProjector
from tomoscope.reconstruction.pat.measurements import PatMeasurements
from tomoscope.reconstruction.pat.options import PatOptions

_RESIDUAL_PIXEL_RANGE = (32, 512)


def select_back_projector(device: str | None) -> BackProjector:
    """Return the CPU kernel, or the torch backend for another device. torch is imported only if `device` is set."""
    if device is not None:
        from tomoscope.models.weights import select_device
        from tomoscope.pat.backends.tensors import back_project_on_device

        if (torch_device := select_device(device)).type != "cpu":
            return partial(back_project_on_device, torch_device)
    return Projector.adjoint


def build_result(
    image: Array, measurements: PatMeasurements, options: PatOptions, notes: Sequence[Note] = (), **method_options: Any
) -> Result:
    """Wrap `image`, (y, x) on `measurements.grid`. `method_options` are those that only this method uses."""
    grid = measurements.grid
    x_mm, y_mm = grid.compute_axes_mm()
    common_options = options.model_dump(mode="json", exclude={"method", "smoothing"})
    return Result(
        image=image.astype(np.float32, copy=False),
        origin_mm=(float(y_mm[0]), float(x_mm[0])),
        spacing_mm=(grid.spacing_mm, grid.spacing_mm),
        method=str(options.method),
        unit=measurements.unit,
        options=common_options | method_options | dict(measurements.resolved_options),
        notes=(*measurements.notes, *notes),
        compute_residual=partial(_compute_residual, measurements.view, grid, image),
        modality="pat",
        quantity="initial_pressure",
        axes=("y", "x"),
        frame=options.frame,
    )


def _compute_residual(view: ArrayView, grid: PixelGrid, image: Array) -> float | None:
    """Return the relative residual of the forward-projected image. Only rings and arcs have a forward model."""
    if view.array.circle is None:
        return None
    pixel_count = int(np.clip(grid.field_mm / view.working_pixel_mm, *_RESIDUAL_PIXEL_RANGE))
    model_grid = PixelGrid(pixel_count, grid.field_mm / pixel_count, grid.centre_mm)
    return SignalModel(view, model_grid).compute_relative_residual(grid.resample_image(image, model_grid))
