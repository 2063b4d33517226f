"""The checks of an FMT rig. Each compares camera frames with a reference frame of a phantom in steady light."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tomoscope.acquisition.exercise.checks import DeviceCheck, check_axis
from tomoscope.acquisition.fmt.exposure import TARGET_LEVEL, Shot, find_robust_peak
from tomoscope.acquisition.fmt.rig import FmtRig, get_filter, get_light_name
from tomoscope.core.arrays import Array
from tomoscope.core.channels import FLUORESCENCE, SILHOUETTE
from tomoscope.core.errors import DeviceError

_OBSERVATION_S = 10.0  # every transient is sampled for this long beyond its allowed time
_SAMPLE_TIMES_S = (0, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.5, 2, 2.5, 3, 4, 5, 7, 10)
_MAX_EXPOSURE_MS = 200.0
_METERING_FRAME_COUNT = 5
_MIN_SIGNAL_COUNTS = 200.0
_DARK_TOLERANCE = 0.01  # fractions of the reference signal
_LIT_TOLERANCE = 0.05
_GAIN_TOLERANCE = 0.2
_TEST_GAIN = 10
_MAX_BLOCKED_FRACTION = 0.5  # of the reference signal, through the emission filter


class _SignalReading(NamedTuple):
    time_s: float  # of the exposure's start, since the command
    signal: float


def exercise_fmt_rig(rig: FmtRig) -> Iterator[DeviceCheck]:
    profile = rig.profile
    yield check_axis(rig, rig.angle_axis, 0.0)
    if rig.height_axis:
        yield check_axis(rig, rig.height_axis, profile.geometry.source_height_mm)
    rig.wait_until_cool(lambda activity: None)
    shots = [Shot(dye=dye) for dye in profile.dyes] or [Shot()]
    is_camera_checked = False
    for shot in (*shots, Shot(SILHOUETTE)) if profile.backlight else shots:
        light_path = _LightPathCheck(rig, shot)
        light_checks = list(light_path.check_light())
        yield from light_checks
        if all(check.passed for check in light_checks) and shot.channel != SILHOUETTE:  # later checks need the light
            if not is_camera_checked:
                is_camera_checked = True
                yield light_path.check_exposure()
                yield from light_path.check_gain()
            yield light_path.check_wheel()
        rig.enter_idle_state()


class _LightPathCheck:
    """The checks that use one light source. Signals are mean counts above the bias, in the reference's bright area."""

    def __init__(self, rig: FmtRig, shot: Shot) -> None:
        self._rig = rig
        self._shot = shot
        self._light_name = get_light_name(rig.profile, shot)
        self._power_mw = None if shot.channel == SILHOUETTE else rig.profile.select_dye(shot.dye).power_mw
        self._exposure_ms = max(10.0, rig.profile.camera.min_exposure_ms)
        self._prepare_settled_shot(shot)
        self._bias = self._expose_frame(rig.profile.camera.min_exposure_ms)[0]
        self._is_bright = np.ones(self._bias.shape, bool)
        self._reference = 0.0

    def check_light(self) -> Iterator[DeviceCheck]:
        """Measure the reference, then sample the signal after switching the light off and on."""
        rig, name = self._rig, self._light_name
        self._switch_on()
        self._sleep_for(_OBSERVATION_S / 4)
        if problem := self._measure_reference():
            yield DeviceCheck(name, "brightness", False, problem)
            return
        settle_s = rig.profile.lights[name].settle_s
        rig.switch_lights_off()
        samples = self._sample_signal(rig.clock.now(), settle_s)
        if (residual := samples[-1].signal / self._reference) > _DARK_TOLERANCE:
            message = f"still gives {residual:.0%} of its light when off. Check its shutter, and the enclosure's seal."
            yield DeviceCheck(name, "off", False, message)
            return
        yield self._assess_settling(name, "off", samples, settle_s, 0.0, _DARK_TOLERANCE * self._reference)
        self._switch_on()  # it returns after settle_s
        samples = self._sample_signal(rig.clock.now() - settle_s, settle_s)
        yield self._assess_settling(name, "on", samples, settle_s, self._reference, _LIT_TOLERANCE * self._reference)

    def check_exposure(self) -> DeviceCheck:
        """Compare the signal's ratio between two exposures with that of the times that the camera reports."""
        min_ms = self._rig.profile.camera.min_exposure_ms
        long_signal, long_ms = self._measure_signal(self._exposure_ms)
        short_signal, short_ms = self._measure_signal(max(self._exposure_ms / 4, min_ms))
        ratio, expected = short_signal / long_signal, short_ms / long_ms
        message = f"{short_ms:.3g} ms gives {ratio:.2f} of the signal of {long_ms:.3g} ms"
        if math.isclose(ratio, expected, rel_tol=2 * _LIT_TOLERANCE):
            return DeviceCheck("camera", "exposure", True, f"{message}.")
        return DeviceCheck(
            "camera", "exposure", False, f"{message}, not {expected:.2f}. Check its shutter and trigger mode."
        )

    def check_gain(self) -> Iterator[DeviceCheck]:
        """Sample the EM gain's rise and fall under constant light, with the exposure divided by the gain."""
        rig, settings = self._rig, self._rig.profile.camera
        gain = min(max(_TEST_GAIN, rig.camera.read_min_em_gain()), settings.max_em_gain)
        if gain == 1 or rig.camera.em_gain_problem:
            return
        baseline_signal, exposure_ms = self._measure_signal(max(self._exposure_ms / gain, settings.min_exposure_ms))
        if baseline_signal * gain > self._reference / TARGET_LEVEL:
            yield DeviceCheck(
                "camera", "EM gain", False, f"would saturate at EM gain {gain}. Lower the profile's power_mw."
            )
            return
        for check_name, target_gain in (("EM gain rising", gain), ("EM gain falling", 1)):
            rig.set_em_gain(target_gain)
            samples = self._sample_signal(rig.clock.now(), settings.gain_settle_s, exposure_ms)
            final_signal = samples[-1].signal
            if target_gain > 1:
                is_gain_accurate = math.isclose(final_signal / baseline_signal, gain, rel_tol=_GAIN_TOLERANCE)
                hint = "" if is_gain_accurate else " Check its amplifier, gain_property and EM calibration."
                message = f"EM gain {gain} multiplies the signal by {final_signal / baseline_signal:.1f}.{hint}"
                yield DeviceCheck("camera", "EM gain", is_gain_accurate, message)
            yield self._assess_settling(
                "camera", check_name, samples, settings.gain_settle_s, final_signal, _LIT_TOLERANCE * final_signal
            )

    def check_wheel(self) -> DeviceCheck:
        """Move to the emission filter, which must block the laser, and sample the return move with a scan's timing."""
        rig, blocked_shot = self._rig, replace(self._shot, channel=FLUORESCENCE)
        blocked_slot, slot = get_filter(rig.profile, blocked_shot).slot, get_filter(rig.profile, self._shot).slot
        self._prepare_settled_shot(blocked_shot)
        self._switch_on()
        blocked_fraction = self._measure_signal(self._exposure_ms)[0] / self._reference
        if blocked_fraction > _MAX_BLOCKED_FRACTION:
            return DeviceCheck(
                "wheel",
                f"slot {blocked_slot}",
                False,
                f"slot {blocked_slot} passes {blocked_fraction:.0%} of the light of slot {slot}. Check that the wheel "
                "turns, that the profile's slots are right, and that the phantom holds no dye.",
            )
        rig.switch_lights_off()
        rig.wait_until_dark()
        started_at = rig.clock.now()
        rig.prepare_shot(self._shot)
        settle_s = max(rig.clock.now(), rig.wheel_settles_at) - started_at
        self._switch_on()
        samples = self._sample_signal(started_at, settle_s)
        check_name = f"slot {blocked_slot} to {slot}"
        return self._assess_settling(
            "wheel", check_name, samples, settle_s, self._reference, _LIT_TOLERANCE * self._reference
        )

    def _prepare_settled_shot(self, shot: Shot) -> None:
        """Prepare `shot` with the lights off, and wait `_OBSERVATION_S` after the wheel has settled."""
        self._rig.switch_lights_off()
        self._rig.prepare_shot(shot)
        self._rig.sleep_until(max(self._rig.clock.now(), self._rig.wheel_settles_at) + _OBSERVATION_S)

    def _switch_on(self) -> None:
        self._rig.switch_light_on(self._light_name, self._power_mw)

    def _sleep_for(self, duration_s: float) -> None:
        self._rig.sleep_until(self._rig.clock.now() + duration_s)

    def _expose_frame(self, exposure_ms: float) -> tuple[Array, float]:
        """Return the counts and the exposure used, in ms. Unlike the rig's frames, it does not wait for any device."""
        rig = self._rig
        rig.camera.set_exposure(exposure_ms)
        used_ms = rig.camera.start_exposure()
        timeout_error = DeviceError("camera", "sent no frame. Check its cable.")
        frame = rig.wait_until(rig.camera.poll_frame, used_ms / 1000 + rig.profile.camera.timeout_s, timeout_error)
        rig.check_active_light()
        return frame.astype(np.float32), used_ms

    def _measure_signal(self, exposure_ms: float) -> tuple[float, float]:
        frame, used_ms = self._expose_frame(exposure_ms)
        return float((frame - self._bias)[self._is_bright].mean()), used_ms

    def _measure_reference(self) -> str | None:
        """Select the exposure and the bright area. Return an error message, if no exposure gives a usable frame."""
        settings = self._rig.profile.camera
        range_counts = settings.get_saturation_counts(1) - float(np.median(self._bias))
        for _ in range(_METERING_FRAME_COUNT):
            frame, self._exposure_ms = self._expose_frame(self._exposure_ms)
            level = find_robust_peak(frame - self._bias) / range_counts
            if TARGET_LEVEL / 2 < level < 1.5 * TARGET_LEVEL:
                break
            factor = 0.1 if level > 0.9 else TARGET_LEVEL / max(level, 1e-3)
            self._exposure_ms = min(max(factor * self._exposure_ms, settings.min_exposure_ms), _MAX_EXPOSURE_MS)
        signal = self._expose_frame(self._exposure_ms)[0] - self._bias
        peak_counts = find_robust_peak(signal)
        if peak_counts > 0.9 * range_counts:
            return "saturates the camera at its shortest exposure. Lower the power, or use a denser phantom."
        if peak_counts < _MIN_SIGNAL_COUNTS:
            slot = get_filter(self._rig.profile, self._shot).slot
            return f"gives no light at the camera. Check its beam, the phantom, and that the wheel is at slot {slot}."
        self._is_bright = signal > peak_counts / 2
        self._reference = self._measure_signal(self._exposure_ms)[0]
        return None

    def _sample_signal(
        self, start_time_s: float, settle_s: float, exposure_ms: float | None = None
    ) -> list[_SignalReading]:
        """Measure the signal after the clock time `start_time_s`. One exposure starts at `settle_s`, as in a scan."""
        clock, exposure_ms = self._rig.clock, exposure_ms or self._exposure_ms
        frame_s = exposure_ms / 1000 + 0.1
        earlier_times_s = [time_s for time_s in _SAMPLE_TIMES_S if time_s + frame_s < settle_s]
        later_times_s = [settle_s + time_s for time_s in _SAMPLE_TIMES_S]
        samples = []
        for time_s in earlier_times_s + later_times_s:
            if time_s in (settle_s, later_times_s[-1]) or start_time_s + time_s >= clock.now():
                self._rig.sleep_until(start_time_s + time_s)
                samples.append(
                    _SignalReading(max(clock.now() - start_time_s, time_s), self._measure_signal(exposure_ms)[0])
                )
        return samples

    def _assess_settling(
        self,
        device: str,
        check_name: str,
        samples: list[_SignalReading],
        settle_s: float,
        expected: float,
        tolerance: float,
    ) -> DeviceCheck:
        """The check fails if a frame that starts at or after `settle_s` is not within `tolerance` of `expected`."""
        last_unsettled_s = max((time_s for time_s, signal in samples if abs(signal - expected) > tolerance), default=-1)
        settled_s = next((time_s for time_s, _ in samples if time_s > last_unsettled_s), None)
        if settled_s is None:
            return DeviceCheck(
                device, check_name, False, f"has not settled {last_unsettled_s:.0f} s after '{check_name}'."
            )
        message = f"settles within {settled_s:.2f} s of '{check_name}'"
        if last_unsettled_s < settle_s:
            return DeviceCheck(device, check_name, True, f"{message}.")
        setting = "gain_settle_s" if device == "camera" else "settle_s"
        return DeviceCheck(
            device, check_name, False, f"{message}, but a scan waits {settle_s:.2f} s. Raise its {setting}."
        )
