"""The sound speed in a scan's metadata for each time point, before autofocus verifies it."""

from tomoscope.core.instrument.calibration import compute_bath_speed_m_s
from tomoscope.core.instrument.geometry import ArrayGeometry
from tomoscope.core.scan import Scan
from tomoscope.storage.slices import find_point_frames

_WATER_SPEED_M_S = 1500.0
_TISSUE_SPEED_M_S = 1540.0


def get_recorded_speed(scan: Scan, frame: int) -> float | None:
    """Return the bath's sound speed at the start of time point `frame` in m/s, or None if the scan gives none.

    The precedence is: a ring calibration, an imported file's declared speed, water at the bath temperature, and the
    profile's nominal speed. The first two follow changes of temperature as water's speed does.
    """
    header = scan.header
    declared_m_s = header.geometry.sound_speed_m_s if isinstance(header.geometry, ArrayGeometry) else None
    is_imported = header.profile is None and not header.simulated
    is_calibrated = header.calibration is not None and header.calibration.ring is not None
    frame_index = find_point_frames(scan, frame).start
    bath_m_s = _get_bath_speed(scan, frame_index)
    if bath_m_s is None:
        return declared_m_s
    if declared_m_s is None or is_calibrated or not is_imported:
        return bath_m_s
    speeds_m_s = (_get_bath_speed(scan, index) for index in range(frame_index + 1))
    first_bath_m_s = next(speed for speed in speeds_m_s if speed is not None)
    return declared_m_s + (bath_m_s - first_bath_m_s)


def get_assumed_speed(is_linear_array: bool) -> float:
    """Return the speed for a scan without one: that of tissue for a linear array, and otherwise of water."""
    return _TISSUE_SPEED_M_S if is_linear_array else _WATER_SPEED_M_S


def compute_speed_drift(scan: Scan, start_frame: int, end_frame: int) -> float:
    """Return the change in the recorded speed between two time points, in m/s."""
    start_m_s, end_m_s = get_recorded_speed(scan, start_frame), get_recorded_speed(scan, end_frame)
    return 0.0 if start_m_s is None or end_m_s is None else end_m_s - start_m_s


def _get_bath_speed(scan: Scan, frame_index: int) -> float | None:
    """Return the speed from the calibration and the latest temperature recorded up to frame `frame_index`."""
    records = scan.records("sinogram")
    temperature_c = records[frame_index].temperature_c
    if temperature_c is None and records[0].temperature_c is not None:
        temperatures_c = (records[index].temperature_c for index in range(frame_index, -1, -1))
        temperature_c = next(value for value in temperatures_c if value is not None)
    # 0.1 degrees moves an image by 7 micrometres. A finer resolution would give each frame its own cached geometry.
    return compute_bath_speed_m_s(scan.header.calibration, temperature_c and round(temperature_c, 1))
