"""The durations of an FMT rig's frames, and of the transitions between them."""

from tomoscope.acquisition.fmt.exposure import PRE_EXPOSURE_FRACTION, Shot
from tomoscope.acquisition.fmt.rig import get_filter, get_light_name, resolve_stage_position
from tomoscope.acquisition.safety.lights import estimate_switching_s
from tomoscope.core.instrument.profile import FmtProfile

_WHEEL_SLOT_S = 1.0  # an FW102C at its high speed
_TYPICAL_SLOT_COUNT = 6
_READOUT_S = 0.04


def estimate_frame_s(profile: FmtProfile, shot: Shot) -> float:
    """Estimate `FmtRig.acquire_frame(shot)` after its transition. A lit frame with EM gain has a pre-exposure."""
    if shot.dark:
        return shot.exposure_ms / 1000 + _READOUT_S
    overhead_s = _READOUT_S + estimate_switching_s(profile.lights[get_light_name(profile, shot)])
    pre_exposure_s = PRE_EXPOSURE_FRACTION * shot.exposure_ms / 1000 + overhead_s if shot.em_gain > 1 else 0
    return pre_exposure_s + shot.exposure_ms / 1000 + overhead_s


def estimate_transition_s(profile: FmtProfile, previous_shot: Shot, shot: Shot) -> float:
    """Estimate `FmtRig.prepare_shot(shot)` after `previous_shot`: the longest of the moves and the EM gain's slew."""
    slot_distance = abs(get_filter(profile, shot).slot - get_filter(profile, previous_shot).slot)
    if slot_distance < _TYPICAL_SLOT_COUNT:
        slot_distance = min(slot_distance, _TYPICAL_SLOT_COUNT - slot_distance)
    durations_s = [slot_distance * max(profile.wheel.settle_s, _WHEEL_SLOT_S)]
    if shot.em_gain != previous_shot.em_gain:
        durations_s.append(profile.camera.gain_settle_s)
    if shot.angle_deg is not None and previous_shot.angle_deg is not None:
        start_deg, end_deg = (
            resolve_stage_position(profile, angle) for angle in (previous_shot.angle_deg, shot.angle_deg)
        )
        durations_s.append(profile.stage.motion.estimate_move_s(end_deg - start_deg))
    if profile.linear_stage:
        start_mm, end_mm = (
            profile.geometry.source_height_mm if height_mm is None else height_mm
            for height_mm in (previous_shot.height_mm, shot.height_mm)
        )
        durations_s.append(profile.linear_stage.motion.estimate_move_s(end_mm - start_mm))
    return max(durations_s)
