"""The checks of a PAT rig, from the traces of an absorber in the ring."""

import math
from collections.abc import Iterator

import numpy as np

from tomoscope.acquisition.exercise.checks import DeviceCheck, check_axis
from tomoscope.acquisition.pat.rig import PatRig
from tomoscope.drivers.devices import Pulse

_OBSERVATION_S = 3.0
_MIN_PULSE_COUNT = 5
_READ_TIMEOUT_S = 0.05
_RATE_TOLERANCE = 0.2
_MAX_DARK_FRACTION = 0.5  # of the amplitude with the laser on
_TRANSFER_ALLOWANCE_S = 0.1  # a pulse's time is its arrival


def exercise_pat_rig(rig: PatRig) -> Iterator[DeviceCheck]:
    profile = rig.profile
    if rig.height_axis:
        yield check_axis(rig, rig.height_axis)
    rig.acquire_frame(profile.protocol)  # switches the laser on, and checks the traces' shape and wavelengths
    duration_s = max(_OBSERVATION_S, _MIN_PULSE_COUNT / profile.ring.rate_hz)
    lit_pulses = _record_pulses(rig, duration_s)
    if len(lit_pulses) < 2:
        yield DeviceCheck(
            "ring", "rate", False, f"sent {len(lit_pulses)} frames in {duration_s:g} s. Check its trigger."
        )
        return
    (first_s, first_counter, _), (last_s, last_counter, _) = lit_pulses[0], lit_pulses[-1]
    rate_hz = (last_counter - first_counter) / max(last_s - first_s, 1e-9)
    matches_profile = math.isclose(rate_hz, profile.ring.rate_hz, rel_tol=_RATE_TOLERANCE)
    hint = "" if matches_profile else f", not {profile.ring.rate_hz:g} Hz. Correct the profile's rate_hz"
    yield DeviceCheck("ring", "rate", matches_profile, f"counts pulses at {rate_hz:.3g} Hz{hint}.")
    if profile.laser is None or rig.recording:
        return
    threshold = _MAX_DARK_FRACTION * float(np.median([amplitude for _, _, amplitude in lit_pulses]))
    rig.switch_lights_off()
    lit_times_s = [time_s for time_s, _, amplitude in _record_pulses(rig, duration_s) if amplitude > threshold]
    last_lit_s, settle_s = max([0.0, *lit_times_s]), profile.laser.settle_s
    if last_lit_s <= settle_s + _TRANSFER_ALLOWANCE_S:
        yield DeviceCheck("laser", "off", True, f"the signal ends within {last_lit_s + 1 / rate_hz:.2g} s of 'off'.")
    elif last_lit_s > duration_s - 2 / rate_hz:
        yield DeviceCheck(
            "laser", "off", False, "the signal stays when it is off. Check its shutter, and the absorber."
        )
    else:
        message = f"the signal lasts {last_lit_s:.2g} s after 'off', but a scan waits {settle_s:g} s."
        yield DeviceCheck("laser", "off", False, f"{message} Raise its settle_s.")


def _record_pulses(rig: PatRig, duration_s: float) -> list[tuple[float, int, float]]:
    """Return the time from now, the counter and the amplitude of each pulse that arrives within `duration_s`."""
    started_at, pulses = rig.clock.now(), []
    while rig.clock.now() - started_at < duration_s:
        rig.raise_if_stopped()
        rig.check_active_light()
        if pulse := rig.ring.read(_READ_TIMEOUT_S):
            pulses.append((rig.clock.now() - pulse.age_s - started_at, pulse.counter, _measure_amplitude(pulse)))
    return pulses


def _measure_amplitude(pulse: Pulse) -> float:
    """Return the median over channels of the peak-to-peak counts, after the laser's electrical pickup."""
    traces = pulse.traces[:, pulse.traces.shape[1] // 8 :]
    return float(np.median(traces.max(1).astype(float) - traces.min(1)))
