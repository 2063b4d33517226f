"""Camera shots, and the arithmetic of auto-exposure."""

from dataclasses import dataclass

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.core.channels import EXCITATION, CameraChannel
from tomoscope.core.instrument.devices import CameraSettings

TARGET_LEVEL = 0.4  # fraction of the sensor's range; the rest is headroom for other angles and later time points
MIN_LEVEL = 0.04  # a frame below this fraction of the range is retaken
MAX_TEST_EXPOSURE_MS = 100.0
PRE_EXPOSURE_FRACTION = 0.05  # length of the test shot that precedes an exposure with EM gain
MAX_OVERLOAD_FACTOR = 4.0  # the EM gain is lowered if the register's output would exceed this multiple of full scale


@dataclass(frozen=True)
class Shot:
    """The settings of one camera frame. `channel` selects the filter and the light source."""

    channel: CameraChannel = EXCITATION
    exposure_ms: float = 10.0
    em_gain: int = 1
    power_mw: float | None = None  # the profile's by default
    angle_deg: float | None = None  # the stage's current angle by default
    dark: bool = False
    height_mm: float | None = None  # of the laser's spot; the geometry's source_height_mm by default
    dye: str | None = None  # selects the laser and the filters; defaults to the profile's settings

    @property
    def sensitivity(self) -> float:
        return self.exposure_ms * self.em_gain


def find_robust_peak(frame: Array) -> float:
    """Return the maximum counts of `frame` (rows, columns) after a 2 x 2 minimum filter.

    The filter removes hot pixels and cosmic rays.
    """
    if min(frame.shape) < 2:
        return float(frame.max())
    row_minima = np.minimum(frame[1:], frame[:-1])
    return float(np.minimum(row_minima[:, 1:], row_minima[:, :-1]).max())


def select_exposure_and_gain(
    counts_per_ms: float, camera: CameraSettings, max_exposure_ms: float, gain_range: tuple[int, int]
) -> tuple[float, int]:
    """Return the exposure (ms) and EM gain that bring a peak of `counts_per_ms` at gain 1 to TARGET_LEVEL.

    Exposure is raised first, because it adds photons, whereas EM gain only amplifies them above the read noise.
    `gain_range` is the register's usable range.
    """
    min_gain, max_gain = gain_range
    exposure_ms = TARGET_LEVEL * camera.get_saturation_counts(1) / counts_per_ms
    gain = min(int(TARGET_LEVEL * camera.full_scale / (counts_per_ms * max_exposure_ms)), max_gain)
    if exposure_ms > 2 * max_exposure_ms and gain >= min_gain:
        return max_exposure_ms, gain
    rounded_ms = float(f"{exposure_ms:.2g}")
    return min(max(rounded_ms, camera.min_exposure_ms), max_exposure_ms), 1
