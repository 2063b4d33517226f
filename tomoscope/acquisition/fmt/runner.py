"""Runs an FMT scan: silhouettes, auto-exposure and dark frames, then one frame for each event."""

from collections import Counter
from dataclasses import replace
from itertools import product

from tomoscope.acquisition.fmt import exposure
from tomoscope.acquisition.fmt.exposure import Shot
from tomoscope.acquisition.fmt.rig import FmtRig
from tomoscope.acquisition.runner import ScanRunner
from tomoscope.acquisition.status import Frame
from tomoscope.core.channels import EXCITATION, SILHOUETTE, CameraChannel, get_dark_channel
from tomoscope.core.protocol import FmtProtocol, FrameEvent, Position, compute_uniform_angles_deg

_MAX_RETAKES = 3

type _CameraSetting = tuple[float, float]  # exposure in ms, and EM gain


def build_initial_shot(protocol: FmtProtocol, channel: CameraChannel, position: Position | None = None) -> Shot:
    """Return a data channel's fixed settings at `position` or, with auto-exposure, its maximum exposure."""
    settings = protocol.exposures[channel]
    shot = Shot(channel, settings.exposure_ms or protocol.max_exposure_ms, settings.em_gain or 1, protocol.power_mw)
    return _move_shot(shot, position or Position())


def _move_shot(shot: Shot, position: Position) -> Shot:
    return replace(shot, angle_deg=position.angle_deg, height_mm=position.height_mm, dye=position.dye)


def order_channels(protocol: FmtProtocol, position: Position, previous_channel: str | None) -> list[CameraChannel]:
    """Start with the previous frame's channel, which halves the wheel moves and the gain changes.

    The last position starts with the excitation, so that a body's optics can be fitted during the last exposure.
    """
    first_channel = EXCITATION if position == protocol.positions[-1] else previous_channel
    return sorted(protocol.channels, key=lambda channel: channel != first_channel)


def _describe_channel(channel: str, dye: str | None) -> str:
    return f"{dye} {channel}" if dye else channel


class FmtRunner(ScanRunner[FmtRig, FmtProtocol]):
    """With auto-exposure, a saturated or underexposed frame is metered and retaken, with matching dark frames."""

    def prepare_series(self, first_event: FrameEvent) -> None:
        rig, protocol = self.rig, self.protocol
        self._shots: dict[tuple[str, str | None], Shot] = {}  # the latest settings, by channel and dye
        self._dark_counts: dict[str, Counter[_CameraSetting]] = {}
        if protocol.wait_for_cooling:
            rig.wait_until_cool(self.report_progress)
        rig.measure_bias()
        self._acquire_silhouettes()
        dyes: tuple[str | None, ...] = protocol.dyes or (None,)
        for dye, channel in product(dyes, protocol.channels):
            shot = build_initial_shot(protocol, channel, replace(first_event.position, dye=dye))
            last_record = next((record for record in reversed(self.scan.records(channel)) if record.dye == dye), None)
            if self._is_auto_exposed(channel) and last_record:
                shot = replace(shot, exposure_ms=last_record.exposure_ms or 1, em_gain=round(last_record.em_gain or 1))
            elif self._is_auto_exposed(channel):
                self.begin_step(f"Choosing the {_describe_channel(channel, dye)} exposure")
                shot = rig.meter_exposure(shot, protocol.max_exposure_ms)
            self._shots[channel, dye] = self._ensure_dark_frames(shot)

    def order_events(self, events: list[FrameEvent]) -> list[FrameEvent]:
        channels = order_channels(self.protocol, events[0].position, self.rig.current_channel)
        return [event for channel in channels for event in events if event.channel == channel]

    def execute_event(self, event: FrameEvent) -> None:
        position = event.position
        assert position.projection is not None
        height_text = "" if position.height_mm is None else f" at {position.height_mm:g} mm"
        channel = _describe_channel(event.channel, position.dye)
        self.begin_step(f"Projection {position.projection + 1} of {self.protocol.projections}{height_text}: {channel}")
        self.store_event_frame(self._acquire_with_retakes(event.channel, position), event)

    def _is_auto_exposed(self, channel: CameraChannel) -> bool:
        return channel == SILHOUETTE or self.protocol.exposures[channel].exposure_ms is None

    def _acquire_with_retakes(self, channel: str, position: Position) -> Frame:
        rig, key = self.rig, (channel, position.dye)
        rig.prepare_shot(_move_shot(self._shots[key], position))
        for remaining_retakes in reversed(range(_MAX_RETAKES + 1)):
            shot = self._shots[key] = self._ensure_dark_frames(_move_shot(self._shots[key], position))
            frame = rig.acquire_frame(shot)
            level = rig.measure_level(frame)
            if not (self._is_auto_exposed(shot.channel) and remaining_retakes and self._can_improve_level(shot, level)):
                break
            metered_shot = rig.meter_exposure(shot, self.protocol.max_exposure_ms)
            if level >= 1 and metered_shot.sensitivity >= shot.sensitivity / 1.5:  # the signal rose during the frame
                exposure_ms = max(metered_shot.exposure_ms / 3, rig.profile.camera.min_exposure_ms)
                metered_shot = replace(metered_shot, exposure_ms=exposure_ms)
            elif level < 1 and metered_shot.sensitivity < 2 * shot.sensitivity:
                break
            self._shots[key] = metered_shot
            self.log_event("retaken", channel=channel, angle_deg=position.angle_deg, level=round(level, 4))
        if level >= 1:
            self.add_warning(f"camera: some {channel} frames are saturated. Lower the exposure, gain or power.")
        if rig.status.cooled is False:
            self.add_warning("camera: the sensor was outside its temperature tolerance for some frames.")
        return frame

    def _can_improve_level(self, shot: Shot, level: float) -> bool:
        camera = self.rig.profile.camera
        if level >= 1:
            return shot.sensitivity > camera.min_exposure_ms
        max_sensitivity = self.protocol.max_exposure_ms * camera.max_em_gain
        return level < exposure.MIN_LEVEL and 2 * shot.sensitivity <= max_sensitivity

    def _ensure_dark_frames(self, shot: Shot) -> Shot:
        """Limit the shot's EM gain, store any missing dark frames for its settings, and return it."""
        shot = self._limit_em_gain(shot)
        dark_channel = get_dark_channel(shot.channel)
        if dark_channel not in self._dark_counts:
            self._dark_counts[dark_channel] = Counter(
                (round(record.exposure_ms or 0, 3), record.em_gain or 1) for record in self.scan.records(dark_channel)
            )
        dark_counts = self._dark_counts[dark_channel]
        setting = round(self.rig.resolve_exposure_ms(shot), 3), shot.em_gain
        activity = self.rig.status.activity
        while dark_counts[setting] < self.protocol.darks:
            self.begin_step(f"Dark frames for {shot.channel}")
            self.store_auxiliary_frame(self.rig.acquire_frame(replace(shot, dark=True)))
            dark_counts[setting] += 1
            self.report_progress(activity)
        # A pause between dark frames discards the measured peak rates, so the gain is checked again.
        limited_shot = self._limit_em_gain(shot)
        return shot if limited_shot == shot else self._ensure_dark_frames(limited_shot)

    def _limit_em_gain(self, shot: Shot) -> Shot:
        """Warn only when the lowered gain is one that the protocol fixed."""
        return self.rig.limit_em_gain(shot, warn=not self._is_auto_exposed(shot.channel))

    def _acquire_silhouettes(self) -> None:
        angles_deg = compute_uniform_angles_deg(self.protocol.silhouettes)
        records = self.scan.records(SILHOUETTE)
        first_index = len(records)
        if first_index >= len(angles_deg):
            return
        self.begin_step("Choosing the silhouette exposure")
        shot = Shot(SILHOUETTE, angle_deg=angles_deg[first_index])
        if records:
            shot = replace(shot, exposure_ms=records[-1].exposure_ms or shot.exposure_ms)
        else:
            shot = self.rig.meter_exposure(shot, self.protocol.max_exposure_ms)
        shot = self._ensure_dark_frames(shot)
        for index in range(first_index, len(angles_deg)):
            self.begin_step(f"Silhouette {index + 1} of {len(angles_deg)}")
            frame = self.rig.acquire_frame(replace(shot, angle_deg=angles_deg[index]))
            self.store_auxiliary_frame(frame, projection=index)
