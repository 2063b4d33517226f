"""The methods for dye that is distributed through a body: MAP-PGAN for animals, and a Bayesian classical method."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tomoscope.analysis.targets import measure_target, segment_targets
from tomoscope.core.result import ERROR_AVERAGING_EXPONENT, Result, Target
from tomoscope.fmt.mouse.anatomy import ORGAN_LABELS
from tomoscope.fmt.tissue.detection import Detection, detect_targets
from tomoscope.fmt.tissue.features import compute_body_features
from tomoscope.fmt.tissue.log_normal import solve_log_normal
from tomoscope.models.map_pgan_animal import AnimalGenerator, Prediction
from tomoscope.reconstruction.fmt.measurements import FmtMeasurements
from tomoscope.reconstruction.fmt.options import FmtOptions
from tomoscope.reconstruction.fmt.tissue_problem import TissueProblem, build_tissue_problem

_MIN_TARGET_PROBABILITY = 0.4
_MIN_PEAK_FRACTION = 0.5
_MIRRORED_AXES = ((), (-2, -1))
_COMPACT_ORGAN_LABELS = [ORGAN_LABELS[name] for name in ("stomach", "spleen", "left kidney", "right kidney", "bladder")]
_NORMAL_95 = 1.96
# Half-widths of 95% intervals, in units of the network's error scales. Calibrated on `sim-torso`, seeds 1000 to 1035.
_ROI_95, _TARGET_95 = 2.0, 1.5
_MIN_POSITION_SD_MM = 0.2  # the error of the surface, which the network's spread leaves out


@dataclass(frozen=True, eq=False)
class AnimalEstimate:
    """Volumes are (z, y, x) on the problem's grid, in 1/mm."""

    problem: TissueProblem
    image: Tensor
    uncertainty: Tensor
    targets: tuple[Target, ...]

    def build_result(self, options: FmtOptions, method: str) -> Result:
        result = self.problem.build_result(options, method, self.image, self.targets, self.uncertainty)
        return replace(result, compute_classical=partial(_solve_bayes, self.problem, options))


@torch.no_grad()
def estimate_distribution(
    measurements: FmtMeasurements, generator: AnimalGenerator, device: str | None
) -> AnimalEstimate:
    """Average the network's outputs over two orientations, and convert its probable detections to targets."""
    problem = build_tissue_problem(measurements, device)
    body_features = compute_body_features(problem.operator)
    predictions = [
        generator(problem.operator, problem.born_ratios, body_features, partial(torch.flip, dims=axes))
        for axes in _MIRRORED_AXES
    ]
    outputs = zip(*map(_select_outputs, predictions), strict=True)
    image, error_scale, intensity, marks = (torch.stack(volumes).mean(0)[0, 0] for volumes in outputs)
    scale_per_mm = predictions[0].scale.item()
    detections = detect_targets(image, intensity.log(), marks, _MIN_TARGET_PROBABILITY)
    targets = [_convert_detection(problem, detection, scale_per_mm) for detection in detections]
    targets.sort(key=lambda target: -target.amount_mm2)
    half_width_factor = _ROI_95 * problem.grid.step_mm ** (3 * ERROR_AVERAGING_EXPONENT)
    uncertainty = error_scale * scale_per_mm * half_width_factor
    return AnimalEstimate(problem, image * scale_per_mm, uncertainty, tuple(targets))


def reconstruct_bayes(measurements: FmtMeasurements, options: FmtOptions) -> Result:
    """Reconstruct the most probable yield under a smooth log-normal prior, with the sample's labels if it has any."""
    return _solve_bayes(build_tissue_problem(measurements, options.device), options)


def _solve_bayes(problem: TissueProblem, options: FmtOptions) -> Result:
    image = solve_log_normal(problem.operator, problem.born_ratios)[0, 0]
    targets = []
    if not problem.measurements.body.is_animal:  # thresholding does not distinguish tumours from organs
        volume, grid = image.cpu().numpy(), problem.grid
        targets = [measure_target(volume, grid, voxels) for voxels in segment_targets(volume, grid, _MIN_PEAK_FRACTION)]
    return problem.build_result(options, "bayes", image, targets)


def _select_outputs(prediction: Prediction) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the image, its error scale, the targets' intensity outside the compact organs, and their marks."""
    organ_probability = prediction.organ_logits.softmax(2)[:, :, _COMPACT_ORGAN_LABELS].sum(2)
    intensity = prediction.log_target_intensity.exp() * (1 - organ_probability).clamp(min=1e-6)
    return prediction.images[-1], prediction.error_scale, intensity, prediction.target_marks


def _convert_detection(problem: TissueProblem, detection: Detection, scale_per_mm: float) -> Target:
    voxel_mm = problem.grid.step_mm
    amount_mm2 = detection.amount * scale_per_mm * voxel_mm**3
    factor = np.exp(_TARGET_95 * detection.log_amount_scale)
    return Target(
        centre_xyz_mm=tuple(problem.grid.convert_to_positions(detection.centre)),
        uncertainty_xyz_mm=tuple(_NORMAL_95 * np.hypot(detection.centre_sd[::-1] * voxel_mm, _MIN_POSITION_SD_MM)),
        diameter_mm=detection.diameter * voxel_mm,
        amount_mm2=amount_mm2,
        amount_interval_mm2=(amount_mm2 / factor, amount_mm2 * factor),
    )
