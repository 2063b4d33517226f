"""The FMT methods that use no trained network."""

from tomoscope.analysis.targets import measure_target, segment_targets
from tomoscope.core.arrays import Array
from tomoscope.core.result import Result
from tomoscope.fmt.inverse.classical import SOLVERS
from tomoscope.reconstruction.fmt.measurements import FmtMeasurements
from tomoscope.reconstruction.fmt.options import FmtOptions
from tomoscope.reconstruction.fmt.results import build_result

_MIN_PEAK_FRACTION = 0.5


def reconstruct_l2(measurements: FmtMeasurements, options: FmtOptions) -> Result:
    """Reconstruct by non-negative, depth-weighted Tikhonov regularisation."""
    return build_classical_result(measurements, options, "l2", SOLVERS["l2"](measurements.problem))


def reconstruct_l1(measurements: FmtMeasurements, options: FmtOptions) -> Result:
    """Reconstruct by the non-negative lasso on Gaussian blobs."""
    return build_classical_result(measurements, options, "l1", SOLVERS["l1"](measurements.problem))


def reconstruct_l0(measurements: FmtMeasurements, options: FmtOptions) -> Result:
    """Reconstruct by greedy selection of Gaussian blobs."""
    return build_classical_result(measurements, options, "l0", SOLVERS["l0"](measurements.problem))


def build_classical_result(
    measurements: FmtMeasurements, options: FmtOptions, method: str, amounts_mm2: Array
) -> Result:
    """Segment and measure the targets in (z, y, x) `amounts_mm2`, the integrated yield of each operator voxel."""
    grid = measurements.problem.operator.grid
    image = amounts_mm2 / grid.step_mm**3
    targets = [measure_target(image, grid, voxels) for voxels in segment_targets(image, grid, _MIN_PEAK_FRACTION)]
    return build_result(measurements, options, method, image, grid, targets)
