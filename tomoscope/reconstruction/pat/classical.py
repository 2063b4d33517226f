"""The classical PAT methods."""

import numpy as np

from tomoscope.core.notes import Note
from tomoscope.core.result import Result
from tomoscope.pat.classical.model_based import reconstruct_total_variation
from tomoscope.pat.classical.nonuniform import back_project_nonuniform
from tomoscope.reconstruction.pat.measurements import PatMeasurements
from tomoscope.reconstruction.pat.options import PatOptions
from tomoscope.reconstruction.pat.results import build_result, select_back_projector

_GRID_MULTIPLE = 8


def reconstruct_ubp(measurements: PatMeasurements, options: PatOptions) -> Result:
    """Universal back-projection. A calibrated full view is first compensated for its irregular element positions."""
    view, grid = measurements.view, measurements.grid
    back_projector = select_back_projector(options.device)
    if measurements.is_calibrated and not measurements.is_sparse:
        image = back_project_nonuniform(view, grid, back_projector)
    else:
        image = view.back_project(grid, back_projector)
    return build_result(image, measurements, options)


def reconstruct_interpolated(measurements: PatMeasurements, options: PatOptions) -> Result:
    """Back-projection after linear interpolation of the missing elements' signals."""
    image = measurements.view.back_project_interpolated(measurements.grid, select_back_projector(options.device))
    notes = []
    if not measurements.is_ordered:
        notes.append(Note("The array is no ring, arc or line, so neighbours are taken in the file's order."))
    return build_result(image, measurements, options, notes)


def reconstruct_model_based(measurements: PatMeasurements, options: PatOptions) -> Result:
    """Least squares with total variation regularisation, initialised with the interpolated back-projection."""
    view, grid = measurements.view, measurements.grid
    select_back_projector(options.device)  # rejects an invalid device, although the solver runs on the CPU
    working_grid = view.build_working_grid(grid, _GRID_MULTIPLE)
    initial_image = view.back_project_interpolated(working_grid)
    image = reconstruct_total_variation(view, working_grid, initial_image, options.smoothing)
    if view.array.circle is None and image.any():
        # The forward model is scaled for a ring, so match the scale of the back-projection.
        image = image * np.vdot(initial_image, initial_image) / np.vdot(initial_image, image)
    return build_result(working_grid.resample_image(image, grid), measurements, options, smoothing=options.smoothing)
