"""The FMT instrument: coordinates the stages, filter wheel, lights and camera."""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from tomoscope.acquisition.fmt import exposure
from tomoscope.acquisition.fmt.exposure import Shot
from tomoscope.acquisition.rig import INTERLOCK_INTERVAL_S, DeviceHandle, Rig
from tomoscope.acquisition.stages import StageAxis, validate_height
from tomoscope.acquisition.status import Frame
from tomoscope.core.arrays import Array
from tomoscope.core.channels import CAMERA_CHANNELS, EXCITATION, SILHOUETTE, CameraChannel, get_dark_channel
from tomoscope.core.errors import DeviceError, InputError
from tomoscope.core.instrument.profile import Filter, FmtProfile
from tomoscope.core.protocol import FmtProtocol, Protocol, compute_uniform_angles_deg
from tomoscope.core.scan import FrameRecord
from tomoscope.drivers.connections import Connections
from tomoscope.drivers.devices import Camera, Wheel
from tomoscope.drivers.wheels import MAX_TRAVEL_PER_SLOT_S

logger = logging.getLogger(__name__)

_COOLING_SETTLE_S = 10.0  # a cooler overshoots, so the temperature must stay within tolerance this long
_NOISE_COUNTS = 30.0
_MAX_RETAKES = 3
_READOUT_GRACE_S = 1.0  # the light is switched off when a readout takes this much longer than the previous one
_MAX_TEST_SHOTS = 7


def resolve_stage_position(profile: FmtProfile, angle_deg: float) -> float:
    """Return `angle_deg`, shifted by 360 degrees if that brings it within the stage's limits."""
    min_deg, max_deg = profile.stage.limits_deg
    for position_deg in (angle_deg, angle_deg - 360, angle_deg + 360):
        if min_deg <= position_deg <= max_deg:
            return position_deg
    raise InputError(f"The stage cannot reach {angle_deg:g} degrees: its limits are {min_deg:g} to {max_deg:g}.")


def get_filter(profile: FmtProfile, shot: Shot) -> Filter:
    return profile.select_dye(shot.dye).filters.get_filter(shot.channel)


def get_light_name(profile: FmtProfile, shot: Shot) -> str:
    return "backlight" if shot.channel == SILHOUETTE else profile.get_laser_name(shot.dye)


def validate_shot(profile: FmtProfile, shot: Shot) -> None:
    """Raise InputError for a shot outside the profile's limits."""
    if shot.height_mm is not None:
        validate_height(profile, shot.height_mm)
    profile = profile.select_dye(shot.dye)
    camera = profile.camera
    power_mw = profile.power_mw if shot.power_mw is None else shot.power_mw
    if not 0 < power_mw <= profile.max_power_mw:
        raise InputError(f"A power of {power_mw:g} mW is outside this rig's range, up to {profile.max_power_mw:g} mW.")
    if power_mw != profile.power_mw and profile.laser.driver not in ("obis", "cobolt"):
        raise InputError(f"This rig's laser has on/off control only, so its power is {profile.power_mw:g} mW.")
    if not 1 <= shot.em_gain <= camera.max_em_gain:
        raise InputError(f"An EM gain of {shot.em_gain} is outside this rig's range, 1 to {camera.max_em_gain}.")
    if not shot.exposure_ms >= camera.min_exposure_ms:
        raise InputError(f"An exposure of {shot.exposure_ms:g} ms is below this rig's {camera.min_exposure_ms:g} ms.")
    if shot.channel == SILHOUETTE and profile.backlight is None:
        raise InputError("Silhouettes need a backlight, and this rig's profile has none.")


class FmtRig(Rig[FmtProfile]):
    def __init__(self, profile: FmtProfile, connections: Connections) -> None:
        super().__init__(profile, connections)
        self._camera: DeviceHandle[Camera] = self._add_device("camera", self._open_camera, self._refresh_camera)
        self.angle_axis = self._add_axis("stage", profile.stage, "angle_deg")
        self._wheel: DeviceHandle[Wheel] = self._add_device(
            "wheel", lambda: connections.open_wheel(profile.wheel), self._refresh_wheel
        )
        self._gain_settles_at = 0.0
        self.wheel_settles_at = 0.0
        self._selected_slot: int | None = None  # None until this process has moved the wheel
        self._bias_counts: float | None = None
        # The latest peak of each channel and dye, in counts per ms and mW at gain 1.
        self._peak_rates: dict[tuple[str, str | None], float] = {}
        self._last_measured_shot: Shot | None = None  # None once a stage has moved
        self._exposure_ends_at = 0.0
        self._last_readout_s = 0.0  # from the end of the latest exposure to the arrival of its frame
        self.current_channel: CameraChannel | None = None  # whose filter is in the light path
        self.current_dye: str | None = None

    @property
    def camera(self) -> Camera:
        return self._camera.get_driver()

    @property
    def wheel(self) -> Wheel:
        return self._wheel.get_driver()

    @property
    def wheel_slot_count(self) -> int | None:
        """None if the wheel is not connected."""
        return None if self._wheel.driver is None else self._wheel.driver.slot_count

    def _open_camera(self) -> Camera:
        camera = self.connections.open_camera(self.profile.camera)
        if camera.has_em_register:  # an earlier program may have left a high gain
            self._gain_settles_at = self.clock.now() + self.profile.camera.gain_settle_s
        return camera

    def _close_devices(self) -> None:
        with suppress(DeviceError):
            if (remaining_s := self._exposure_ends_at - self.clock.now()) > _READOUT_GRACE_S and self.camera.is_busy():
                logger.warning("camera: cannot be closed until its exposure ends, in %.0f s.", remaining_s)
        super()._close_devices()

    def _refresh_camera(self) -> None:
        self._lower_idle_gain()
        self.read_temperature()

    def _lower_idle_gain(self) -> None:
        """Set the EM gain to 1. If the camera is busy with a discarded exposure, the next refresh retries."""
        if not self.camera.is_busy():
            self.set_em_gain(1)

    def _refresh_wheel(self) -> None:
        self.set_device_status("wheel", f"slot {self.wheel.read_slot()}")

    def _list_idle_steps(self) -> list[Callable[[], None]]:
        return [
            self._peak_rates.clear,  # the signal can rise during a wait, so it is remeasured before using EM gain
            lambda: self.camera.abort_exposure(),
            self._lower_idle_gain,
        ]

    def list_axis_targets(self, protocol: Protocol) -> dict[StageAxis, list[float]]:
        assert isinstance(protocol, FmtProtocol)
        positions_deg = []
        for angle_deg in (*protocol.angles_deg, *compute_uniform_angles_deg(protocol.silhouettes)):
            with suppress(InputError):  # validate_protocol reports it
                positions_deg.append(resolve_stage_position(self.profile, angle_deg))
        targets = {self.angle_axis: positions_deg} if positions_deg else {}
        if self.height_axis:
            targets[self.height_axis] = [*protocol.heights_mm] or [self.profile.geometry.source_height_mm]
        return targets

    def find_limit_faults(self, protocol: Protocol) -> list[str]:
        assert isinstance(protocol, FmtProtocol)
        faults = super().find_limit_faults(protocol)
        has_fixed_gain = any((settings.em_gain or 1) > 1 for settings in protocol.exposures.values())
        if has_fixed_gain and self._camera.driver and self.camera.em_gain_problem:
            faults.append(f"camera: {self.camera.em_gain_problem}")
        dyes: list[str | None] = [dye for dye in protocol.dyes if dye in self.profile.dyes]
        for dye in dyes or [None]:
            dye_profile, laser_name = self.profile.select_dye(dye), self.profile.get_laser_name(dye)
            power_mw = protocol.power_mw or dye_profile.power_mw
            if (laser := self.light_info.get(laser_name)) and laser.power_range_mw:
                min_mw, max_mw = laser.power_range_mw
                if not min_mw <= power_mw <= max_mw:
                    faults.append(
                        f"{laser_name}: cannot give {power_mw:g} mW; choose from {min_mw:g} to {max_mw:g} mW."
                    )
            max_slot = max(dye_profile.filters.get_filter(channel).slot for channel in CAMERA_CHANNELS)
            if (slot_count := self.wheel_slot_count) is not None and max_slot > slot_count:
                faults.append(
                    f"wheel: has {slot_count} slots, so there is no slot {max_slot}. Correct the profile's filters."
                )
        return faults

    def read_temperature(self) -> float | None:
        """Return the sensor's temperature in °C, and update the status."""
        settings = self.profile.camera
        temperature_c = self.status.temperature_c if self.camera.is_busy() else self.camera.read_temperature_c()
        is_cooled = None
        if temperature_c is not None and settings.temperature_c is not None:
            is_cooled = abs(temperature_c - settings.temperature_c) <= settings.temperature_tolerance_c
        self.update_status(temperature_c=temperature_c, cooled=is_cooled)
        text = "ready" if temperature_c is None else f"{temperature_c:.0f} °C"
        self.set_device_status(
            "camera", f"{text}, cooling to {settings.temperature_c} °C" if is_cooled is False else text
        )
        return temperature_c

    def wait_until_cool(self, on_progress: Callable[[str], None]) -> None:
        settings = self.profile.camera
        last_warm_at = -float("inf")

        def is_settled() -> bool:
            nonlocal last_warm_at
            self.read_temperature()
            if self.status.cooled is False:
                last_warm_at = self.clock.now()
                on_progress(f"Waiting for the camera ({self.status.devices['camera'].text})")
            return self.clock.now() - last_warm_at >= _COOLING_SETTLE_S

        timeout_error = DeviceError(
            "camera",
            f"did not settle at {settings.temperature_c} °C within {settings.cooling_timeout_s:g} s. "
            "Check its fan or water, or raise the profile's temperature_c.",
        )
        self.wait_until(is_settled, settings.cooling_timeout_s, timeout_error, interval_s=1.0)

    def rotate_stage(self, angle_deg: float) -> None:
        """Move to the absolute `angle_deg`, and verify the position."""
        self._start_move(self.angle_axis, resolve_stage_position(self.profile, angle_deg))
        self.angle_axis.finish_move()

    def _start_move(self, axis: StageAxis, target: float) -> None:
        if axis.start_move(target):
            self._last_measured_shot = None

    def _wait_until_idle(self) -> None:
        """Wait until the last switch-off has settled, and until any discarded exposure has ended."""
        self.wait_until_dark()
        timeout_s = self._exposure_ends_at - self.clock.now() + 2 * self.profile.camera.timeout_s
        timeout_error = DeviceError("camera", "is still busy with a discarded exposure. Check its cable.")
        self.wait_until(lambda: not self.camera.is_busy(), timeout_s, timeout_error, interval_s=0.1)

    def prepare_shot(self, shot: Shot) -> None:
        """Move the stages and the wheel for `shot`, while the EM gain slews. The slew may continue after it returns."""
        self._wait_until_idle()
        is_gain_safe = shot.dark or (shot.channel, shot.dye) in self._peak_rates
        self.set_em_gain(shot.em_gain if is_gain_safe else 1)  # otherwise a test shot at gain 1 comes first
        if shot.angle_deg is not None:
            self._start_move(self.angle_axis, resolve_stage_position(self.profile, shot.angle_deg))
        height_mm = shot.height_mm
        if height_mm is None and not (shot.dark or shot.channel == SILHOUETTE):
            height_mm = self.profile.geometry.source_height_mm
        if self.height_axis and height_mm is not None:
            self._start_move(self.height_axis, height_mm)
        self._select_filter(shot)
        for axis in self._axes:
            axis.finish_move()

    def acquire_frame(self, shot: Shot) -> Frame:
        """Acquire one frame, with the light on only during its exposure. Its record has the applied settings."""
        validate_shot(self.profile, shot)
        self.prepare_shot(shot)
        return self._expose_with_retakes(self.limit_em_gain(shot))

    def resolve_exposure_ms(self, shot: Shot) -> float:
        """Return the exposure time that the camera uses for `shot`, according to its latest read-back."""
        self._wait_until_idle()
        return self.camera.set_exposure(shot.exposure_ms)

    def _expose_with_retakes(self, shot: Shot) -> Frame:
        """Retake a frame during which the light was cut off."""
        for _ in range(_MAX_RETAKES):
            try:
                return self._expose_frame(shot)
            except DeviceError as error:
                if error.code != "light_cutoff":
                    raise
                self.warnings.append(f"{error} The frame was taken again.")
        return self._expose_frame(shot)

    def _expose_frame(self, shot: Shot) -> Frame:
        self.raise_if_stopped()
        self._apply_settings(shot)
        temperature_c = self.read_temperature()
        power_mw = self._get_power_mw(shot)
        with self.ensure_cleanup(self.switch_lights_off):
            if not shot.dark:
                self.switch_light_on(get_light_name(self.profile, shot), power_mw)
            started_at = self.clock.now()
            exposure_ms = self.camera.start_exposure()
            data = self._read_out_frame(exposure_ms, shot)
            self.check_active_light(max_age_s=0)
        self._check_light_path(shot)
        if not math.isclose(exposure_ms, shot.exposure_ms, rel_tol=0.02, abs_tol=0.05):
            self.warnings.append(f"camera: exposes for {exposure_ms:g} ms when less is requested; frames record that.")
        record = FrameRecord(
            time_s=started_at + exposure_ms / 2000,
            angle_deg=self.status.angle_deg if shot.angle_deg is None else shot.angle_deg,
            height_mm=shot.height_mm,
            dye=shot.dye,
            exposure_ms=exposure_ms,
            em_gain=shot.em_gain,
            power_mw=0.0 if shot.dark else power_mw,
            transmission=get_filter(self.profile, shot).transmission,
            full_scale=self.profile.camera.get_saturation_counts(shot.em_gain),
            temperature_c=temperature_c,
        )
        frame = Frame(get_dark_channel(shot.channel) if shot.dark else shot.channel, data, record)
        self._last_measured_shot = shot
        if not shot.dark:
            self._update_peak_rate(shot, frame)
        return frame

    def _apply_settings(self, shot: Shot) -> None:
        """Set the gain, exposure and filter, and wait until all have settled."""
        self._wait_until_idle()
        self.set_em_gain(shot.em_gain)
        self.camera.set_exposure(shot.exposure_ms)
        self._select_filter(shot)
        self.sleep_until(max(self._gain_settles_at, self.wheel_settles_at))

    def set_em_gain(self, gain: int) -> None:
        """Start the slew to `gain`. The next frame waits for its end."""
        if gain != self.camera.em_gain:
            self.camera.set_em_gain(gain)
            self._gain_settles_at = self.clock.now() + self.profile.camera.gain_settle_s

    def _select_filter(self, shot: Shot) -> None:
        """The wheel's travel time is counted here, because an adapter may only echo the requested slot."""
        wheel, slot = self.wheel, get_filter(self.profile, shot).slot
        if slot != self._selected_slot or slot != wheel.read_slot():
            distance = wheel.slot_count // 2  # from an unknown slot
            if self._selected_slot is not None and self._selected_slot != slot:
                distance = min(
                    (slot - self._selected_slot) % wheel.slot_count, (self._selected_slot - slot) % wheel.slot_count
                )
            self._selected_slot = None
            started_at, slot_s = max(self.wheel_settles_at, self.clock.now()), self.profile.wheel.settle_s
            # If the exchange fails, the wheel may still be turning when it is next used.
            self.wheel_settles_at = started_at + distance * max(slot_s, MAX_TRAVEL_PER_SLOT_S)
            wheel.select_slot(slot)
            self.wheel_settles_at = started_at + distance * slot_s
            self._selected_slot = slot
        self.set_device_status("wheel", f"slot {slot}")
        self.current_channel, self.current_dye = shot.channel, shot.dye

    def _update_peak_rate(self, shot: Shot, frame: Frame) -> None:
        """A saturated frame leaves the channel's rate unknown."""
        self._peak_rates.pop((shot.channel, shot.dye), None)
        if self._bias_counts is not None and (level := self.measure_level(frame)) < 1:
            counts = max(level * self._get_range_counts(shot.em_gain) - _NOISE_COUNTS, 0)
            self._peak_rates[shot.channel, shot.dye] = counts / (
                _get_sensitivity(frame) * (self._get_power_mw(shot) or 1)
            )

    def _read_out_frame(self, exposure_ms: float, shot: Shot) -> Array:
        """An overdue frame is awaited with the light off, and then discarded: its exposure may have started late."""
        camera, timeout_s = self.camera, self.profile.camera.timeout_s
        checked_at = self.clock.now()
        self._exposure_ends_at = checked_at + exposure_ms / 1000
        readout_s = 0.0

        def poll_frame() -> Array | None:
            nonlocal checked_at, readout_s
            if self.clock.now() - checked_at >= 2 * INTERLOCK_INTERVAL_S:
                self._check_light_path(shot)
                checked_at = self.clock.now()
            readout_s = self.clock.now() - self._exposure_ends_at
            data = camera.poll_frame()
            if data is None and self._active_light and readout_s > self._last_readout_s + _READOUT_GRACE_S:
                self.switch_lights_off()
            return data

        timeout_error = DeviceError(
            "camera", f"sent no frame within {timeout_s:g} s of the exposure's end. Check its cable."
        )
        data = self.wait_until(poll_frame, exposure_ms / 1000 + timeout_s, timeout_error)
        self._last_readout_s = max(readout_s, 0.0)
        if not (shot.dark or self._active_light):
            raise DeviceError("camera", "sent a frame so late that the light was already off.", code="light_cutoff")
        return data

    def _check_light_path(self, shot: Shot) -> None:
        """An open enclosure or the wrong filter invalidates a frame, and can overload the EM register."""
        is_main_laser_off = shot.dark or get_light_name(self.profile, shot) != "laser"
        if is_main_laser_off and self.read_light_state("laser").interlock_closed is False:
            raise DeviceError("laser", self.status.devices["laser"].text, code="interlock_open")
        expected_slot = get_filter(self.profile, shot).slot
        if (actual_slot := self.wheel.read_slot()) != expected_slot:
            raise DeviceError(
                "wheel",
                f"moved from slot {expected_slot} to {actual_slot} during an exposure, so the frame was discarded.",
            )

    def _get_power_mw(self, shot: Shot) -> float | None:
        return None if shot.channel == SILHOUETTE else shot.power_mw or self.profile.select_dye(shot.dye).power_mw

    def measure_bias(self) -> float:
        """Return the peak counts of a dark frame. Only the first call acquires one."""
        if self._bias_counts is None:
            exposure_ms = max(self.profile.camera.min_exposure_ms, 1.0)
            shot = Shot(self.current_channel or EXCITATION, exposure_ms, dark=True, dye=self.current_dye)
            dark_frame = self._expose_frame(shot)
            self._bias_counts = exposure.find_robust_peak(dark_frame.data)
        return self._bias_counts

    def _get_range_counts(self, em_gain: float) -> float:
        """Return the counts between the bias and saturation."""
        return max(self.profile.camera.get_saturation_counts(em_gain) - self.measure_bias(), 1.0)

    def measure_level(self, frame: Frame) -> float:
        """Return the frame's peak as a fraction of the sensor's range: 1 or more when it is saturated."""
        signal_counts = exposure.find_robust_peak(frame.data) - self.measure_bias()
        return signal_counts / self._get_range_counts(frame.record.em_gain or 1)

    def limit_em_gain(self, shot: Shot, warn: bool = True) -> Shot:
        """Return `shot` with an EM gain that does not overload the register. This may acquire test shots."""
        shot, camera = self._lower_gain_for_peak_rate(shot, warn), self.profile.camera
        max_output_counts = (camera.full_well_counts or float("inf")) * shot.em_gain
        can_overload = max_output_counts > exposure.MAX_OVERLOAD_FACTOR * camera.full_scale
        if shot.dark or shot.em_gain == 1 or not can_overload or shot == self._last_measured_shot:
            return shot
        # The signal may have risen, through uptake or rotation. A short pre-exposure loads the register far less.
        pre_exposure_ms = max(exposure.PRE_EXPOSURE_FRACTION * shot.exposure_ms, camera.min_exposure_ms)
        self._expose_with_retakes(replace(shot, exposure_ms=pre_exposure_ms))
        self._last_measured_shot = self._lower_gain_for_peak_rate(shot, warn)
        return self._last_measured_shot

    def _lower_gain_for_peak_rate(self, shot: Shot, warn: bool) -> Shot:
        """Use the peak rate of the channel's latest frame, or else of a test shot at gain 1."""
        if shot.dark or shot.em_gain == 1:
            return shot
        if (shot.channel, shot.dye) not in self._peak_rates:
            self.measure_bias()
            test_exposure_ms = min(shot.exposure_ms, exposure.MAX_TEST_EXPOSURE_MS)
            self.acquire_frame(replace(shot, exposure_ms=test_exposure_ms, em_gain=1))
        full_scale = self.profile.camera.full_scale
        peak_rate = self._peak_rates.get((shot.channel, shot.dye), float("inf"))
        counts = peak_rate * shot.exposure_ms * (self._get_power_mw(shot) or 1)
        if counts * shot.em_gain <= exposure.MAX_OVERLOAD_FACTOR * full_scale:
            return shot
        gain = int(exposure.TARGET_LEVEL * full_scale / counts)
        if gain < self.camera.read_min_em_gain():
            gain = 1
        if warn:
            self.warnings.append(
                f"camera: the {shot.channel} light is too bright for EM gain {shot.em_gain}, so it was lowered."
            )
        return replace(shot, em_gain=gain)

    def meter_exposure(self, shot: Shot, max_exposure_ms: float) -> Shot:
        """Return `shot` with the exposure and EM gain that short test shots select."""
        camera = self.profile.camera
        self._wait_until_idle()
        max_gain = 1 if shot.channel == SILHOUETTE or self.camera.em_gain_problem else camera.max_em_gain
        gain_range = self.camera.read_min_em_gain(), max_gain

        def select_shot(counts_per_ms: float, limit_ms: float) -> Shot:
            limit_ms = max(limit_ms, camera.min_exposure_ms)
            exposure_ms, em_gain = exposure.select_exposure_and_gain(counts_per_ms, camera, limit_ms, gain_range)
            return replace(shot, exposure_ms=exposure_ms, em_gain=em_gain)

        test_shot = replace(shot, exposure_ms=max(min(10.0, max_exposure_ms), camera.min_exposure_ms), em_gain=1)
        tested_shots = set()
        self.measure_bias()
        while True:
            tested_shots.add(test_shot)
            frame = self.acquire_frame(test_shot)
            level = self.measure_level(frame)
            # A saturated shot gives only a lower bound on the rate, and one at the noise floor only an upper bound.
            estimated_level = 10 if level >= 1 else max(level, 0.002)
            counts_per_ms = estimated_level * self._get_range_counts(test_shot.em_gain) / _get_sensitivity(frame)
            test_shot = select_shot(counts_per_ms, min(max_exposure_ms, exposure.MAX_TEST_EXPOSURE_MS))
            if 0.005 < level < 1 or test_shot in tested_shots or len(tested_shots) >= _MAX_TEST_SHOTS:
                return select_shot(counts_per_ms, max_exposure_ms)


def _get_sensitivity(frame: Frame) -> float:
    """Return the product of the exposure (ms) and the EM gain that the camera used."""
    return (frame.record.exposure_ms or 1) * (frame.record.em_gain or 1)
