"""An open rig, for the window, the command line, calibration and scripts. It does not depend on Qt."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from tomoscope.acquisition.fmt.exposure import Shot
from tomoscope.acquisition.fmt.rig import FmtRig, validate_shot
from tomoscope.acquisition.fmt.runner import build_initial_shot
from tomoscope.acquisition.modalities import get_planner
from tomoscope.acquisition.pat.rig import PatRig
from tomoscope.acquisition.readiness import Readiness, assess_readiness, get_free_bytes, validate_protocol
from tomoscope.acquisition.rig import ConnectionFailed, Stopped
from tomoscope.acquisition.runner import ScanRunner
from tomoscope.acquisition.status import Frame, Listener, RigStatus, ScanOutcome
from tomoscope.core.errors import InputError, ScanError, TomoscopeError
from tomoscope.core.instrument.profile import Profile
from tomoscope.core.protocol import Exposure, FmtProtocol, PatProtocol, Protocol
from tomoscope.core.sample import Sample
from tomoscope.drivers.clock import VirtualClock
from tomoscope.storage.calibrations import list_calibration_warnings
from tomoscope.storage.files import check_path_unused
from tomoscope.storage.store.writer import ScanWriter
from tomoscope.workflows.acquire.planning import (
    build_header,
    create_rig,
    open_resumable_scan,
    resolve_profile,
    resolve_scan_plan,
)

__all__ = [
    "ConnectionFailed",
    "Frame",
    "Listener",
    "Readiness",
    "RigStatus",
    "ScanOutcome",
    "Session",
    "Shot",
    "Stopped",
]

_REFRESH_INTERVAL_S = 0.5
_PREVIEW_INTERVAL_S = 0.05  # between preview frames, when the simulated clock skips waits

type FrameRequest = Shot | PatProtocol


@dataclass(frozen=True)
class _Preview:
    request: FrameRequest
    on_frame: Callable[[Frame], None]
    on_error: Callable[[Exception], None]


class Session:
    """Operations on the rig block, so call them from a worker thread. One runs at a time, and suspends any preview.

    `status`, `readiness`, `stop`, `pause`, `mark_injected`, `note` and the preview's methods are thread-safe and do
    not block. The light is off whenever an operation returns or raises. After `stop`, a scan returns its outcome and
    any other operation raises `Stopped`.
    """

    def __init__(self, profile: Profile | str | Path | None = None, *, realtime: bool = True) -> None:
        """Connect to every device, or raise ConnectionFailed with all the faults. `realtime` is for simulated rigs."""
        self.profile: Profile = resolve_profile(profile)
        self.rig: FmtRig | PatRig = create_rig(self.profile, realtime)
        self.simulator = self.rig.simulator  # None on a real rig
        self._loaded_sample: Sample | None = self.profile.sample
        self._scene_settings: dict[str, Any] = (
            self.profile.simulation.dump_scene_fields() if self.profile.simulation else {}
        )
        self._busy = threading.RLock()  # held by the thread that uses the rig
        self._state_lock = threading.Lock()  # guards `_owner_thread_id` and `_background_thread`
        self._operation_pending = threading.Event()  # an operation is waiting for the preview to release the rig
        self._closed = threading.Event()
        self._background_wakeup = threading.Event()
        self._owner_thread_id: int | None = None
        self._background_thread: threading.Thread | None = None
        self._stop_count = 0
        self._preview: _Preview | None = None
        self._runner: ScanRunner[Any, Any] | None = None
        self._injected_at: float | None = None
        try:
            if faults := self.rig.connect_devices():
                raise ConnectionFailed(faults)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        with self.rig.ensure_cleanup(self.close):
            if error:
                raise error

    def close(self) -> None:
        """Stop any operation, wait for it, and release the rig. It is idempotent."""
        self._closed.set()
        self.stop()
        with self._busy:
            self.rig.close()

    def status(self) -> RigStatus:
        """Return the latest snapshot. The first call starts a thread that refreshes it while the rig is idle."""
        self._start_background_thread()
        return self.rig.status

    def readiness(self, protocol: Protocol, output: str | Path = ".", sample: Sample | None = None) -> Readiness:
        """Return the duration, disk space, faults and warnings of a scan at or under `output`."""
        try:
            protocol, sample = resolve_scan_plan(self.profile, protocol, sample)
        except InputError as error:
            return Readiness(0.0, 0, get_free_bytes(Path(output)), faults=(str(error),), warnings=())
        readiness = assess_readiness(self.rig, protocol, Path(output))
        calibration_warnings = list_calibration_warnings(self.profile, self.rig.identities, sample.probe)
        return replace(readiness, warnings=(*readiness.warnings, *calibration_warnings))

    def stop(self) -> None:
        """Switch the light off, and end the preview and any operation."""
        self._preview = None
        self._stop_count += 1
        self.rig.request_stop()
        self._background_wakeup.set()

    def pause(self, paused: bool = True) -> None:
        """Pause the scan after the current frame, with the light off, or continue it. Deadlines are unchanged."""
        if runner := self._runner:
            runner.set_paused(paused)

    def mark_injected(self, ago_s: float = 0.0) -> None:
        """Record that the dye was injected `ago_s` seconds ago. Outside a scan, the mark applies to the next one."""
        self._injected_at = injected_at = self.rig.clock.now() - ago_s
        if runner := self._runner:
            with suppress(ScanError):  # the scan has just closed, or is about to report its own write error
                runner.mark_injected(injected_at)

    @property
    def injected_ago_s(self) -> float | None:
        """The seconds since the injection that is marked for this scan or the next."""
        injected_at = self._injected_at
        return None if injected_at is None else self.rig.clock.now() - injected_at

    def clear_injection_mark(self) -> None:
        """Clear an injection mark that no scan has used yet."""
        self._injected_at = None

    def note(self, text: str) -> None:
        """Add the operator's note to the running scan's event log."""
        if not (runner := self._runner):
            raise InputError("A note needs a running scan.")
        runner.log_event("note", text=text)

    @contextmanager
    def reserve_rig(self, activity: str) -> Iterator[None]:
        """Reserve the rig for several steps, so that a Stop between two of them takes effect. It is reentrant."""
        if self._owner_thread_id == threading.get_ident():
            self.rig.raise_if_stopped()
            with self.rig.ensure_cleanup(self.rig.end_step):
                yield
            return
        with self._state_lock:
            if self._closed.is_set():
                raise InputError("The rig has been closed.")
            if self._owner_thread_id is not None:
                raise InputError(f"The rig is busy ({self.rig.status.activity.lower()}): wait, or press Stop.")
            self._owner_thread_id = threading.get_ident()
            initial_stop_count = self._stop_count
        try:
            self._operation_pending.set()
            with self._busy:
                self._operation_pending.clear()
                self.rig.stop_requested.clear()
                if self._stop_count != initial_stop_count or self._closed.is_set():  # while waiting for the preview
                    raise Stopped
                self.rig.update_status(activity=activity)
                with self.rig.ensure_cleanup(self.rig.enter_idle_state):
                    yield
        finally:
            self.rig.update_status(activity="")
            self._operation_pending.clear()
            self._owner_thread_id = None
            self._background_wakeup.set()

    def load_sample(self, sample: Sample | None, **simulation: Any) -> None:
        """On a simulated rig, load `sample` (None for an empty stage) and change fields of `simulation`."""
        if self.simulator:
            self.simulator.load_sample(sample, simulation)
            self._loaded_sample = sample
            self._scene_settings = self._scene_settings | simulation

    @contextmanager
    def load_sample_temporarily(self, sample: Sample | None, **simulation: Any) -> Iterator[None]:
        """Load `sample` on a simulated rig, and restore the previous sample and settings on exit."""
        previous_sample, previous_settings = self._loaded_sample, self._scene_settings
        try:
            self.load_sample(sample, **simulation)
            yield
        finally:
            self.load_sample(previous_sample, **previous_settings)

    def move_to(self, angle_deg: float) -> None:
        with self.reserve_rig("Turning the stage"):
            self._fmt_rig.rotate_stage(angle_deg)

    def jog(self, by_deg: float) -> None:
        with self.reserve_rig("Turning the stage"):
            axis = self._fmt_rig.angle_axis
            axis.ensure_homed()
            self._fmt_rig.rotate_stage(axis.read_coordinate() + by_deg)

    def move_to_height(self, height_mm: float) -> None:
        """Move the linear stage. An FMT shot moves it again, to its own `height_mm`."""
        with self.reserve_rig("Moving the linear stage"):
            self.rig.move_to_height(height_mm)

    def meter_exposure(self, shot: Shot, max_exposure_ms: float = 1500.0) -> Shot:
        """Return `shot` with the exposure and EM gain that test shots select for its channel, angle and power."""
        with self.reserve_rig("Choosing the exposure"):
            return self._fmt_rig.meter_exposure(shot, max_exposure_ms)

    def auto_exposure(self, protocol: FmtProtocol) -> FmtProtocol:
        """Return `protocol` with each channel's exposure metered at its highest-intensity position."""
        validate_protocol(self.profile, protocol)
        rig = self._fmt_rig
        metered_shots: dict[str, list[Shot]] = {channel: [] for channel in protocol.channels}
        with self.reserve_rig("Choosing the exposure"):
            for position in protocol.positions:
                for channel in sorted(protocol.channels, key=lambda channel: channel != rig.current_channel):
                    metered_shots[channel].append(
                        self.meter_exposure(build_initial_shot(protocol, channel, position), protocol.max_exposure_ms)
                    )
        exposures = {}
        for channel_name, shots in metered_shots.items():
            shot = min(shots, key=lambda shot: shot.sensitivity)
            exposures[channel_name] = Exposure(exposure_ms=shot.exposure_ms, em_gain=shot.em_gain)
        return protocol.copy_with(**exposures)

    def take(self, shots: Iterable[Shot] | PatProtocol, on_frame: Callable[[Frame], None] | None = None) -> list[Frame]:
        """Acquire frames without storing them: camera shots, or a PAT protocol's sinograms back to back."""
        requests: list[FrameRequest] = [shots] * shots.frames if isinstance(shots, PatProtocol) else [*shots]
        for request in set(requests):
            self._validate_request(request)
        frames = []
        with self.reserve_rig("Taking frames"):
            for request in requests:
                frames.append(self._acquire_frame(request))
                if on_frame:
                    on_frame(frames[-1])
        return frames

    def start_preview(
        self, request: FrameRequest, on_frame: Callable[[Frame], None], on_error: Callable[[Exception], None]
    ) -> None:
        """Acquire frames continuously on the session's background thread. Another call replaces the request.

        The preview is suspended during other operations, and ends on Stop, on an error, or when a scan starts.
        """
        self._validate_request(request)
        self._preview = _Preview(request, on_frame, on_error)
        self._start_background_thread()
        self._background_wakeup.set()

    def stop_preview(self) -> None:
        """End the preview after the current frame. `stop` ends it immediately."""
        self._preview = None

    @property
    def is_previewing(self) -> bool:
        return self._preview is not None

    def run(
        self, protocol: Protocol, output: str | Path, sample: Sample | None = None, listener: Listener | None = None
    ) -> ScanOutcome:
        """Acquire a new scan. A fault raises ScanError, and leaves a scan that opens and can be resumed."""
        protocol, sample = resolve_scan_plan(self.profile, protocol, sample)
        check_path_unused(Path(output))
        self.stop_preview()
        with self.reserve_rig("Starting"):
            self._require_readiness(protocol, Path(output), stored_count=0)
            self.load_sample(sample)
            header = build_header(self.rig, protocol, sample)
            self.rig.raise_if_stopped()
            return self._execute_scan(ScanWriter.create_scan(output, header), protocol, listener)

    def resume(self, path: str | Path, listener: Listener | None = None) -> ScanOutcome:
        """Acquire the frames that an interrupted scan lacks. Its event log records the gap."""
        scan, protocol = open_resumable_scan(path, self.profile)
        validate_protocol(self.profile, protocol)
        self.stop_preview()
        with self.reserve_rig("Resuming"):
            self._require_readiness(protocol, scan.path, scan.frame_count)
            simulation = (scan.header.truth or {}).get("simulation", {})
            self.load_sample(scan.header.sample, **simulation)
            return self._execute_scan(ScanWriter.reopen_scan(scan.path), protocol, listener, is_resumed=True)

    def _require_readiness(self, protocol: Protocol, output: Path, stored_count: int) -> None:
        self.rig.refresh_devices()
        if faults := assess_readiness(self.rig, protocol, output, stored_count).faults:
            raise ScanError("\n".join(faults))

    def _execute_scan(
        self, writer: ScanWriter, protocol: Protocol, listener: Listener | None, is_resumed: bool = False
    ) -> ScanOutcome:
        planner = get_planner(self.profile)
        with writer:
            point_duration_s = planner.estimate_point_s(self.profile, protocol)
            runner = planner.runner_type(self.rig, protocol, writer, listener or Listener(), point_duration_s)
            self._runner = runner
            try:
                if is_resumed:
                    runner.log_event("resumed", frames=runner.stored_count)
                if self._injected_at is not None:
                    runner.mark_injected(self._injected_at)
                return runner.execute_scan()
            finally:
                self._runner = self._injected_at = None

    @property
    def _fmt_rig(self) -> FmtRig:
        if not isinstance(self.rig, FmtRig):
            raise InputError("A PAT rig has no stage or camera.")
        return self.rig

    def _validate_request(self, request: FrameRequest) -> None:
        if isinstance(request, Shot):
            validate_shot(self._fmt_rig.profile, request)
        else:
            validate_protocol(self.profile, request)

    def _acquire_frame(self, request: FrameRequest) -> Frame:
        if isinstance(request, Shot):
            return self._fmt_rig.acquire_frame(request)
        assert isinstance(self.rig, PatRig), "_validate_request checks the modality"
        return self.rig.acquire_frame(request)

    def _start_background_thread(self) -> None:
        with self._state_lock:
            if self._background_thread is None:
                self._background_thread = threading.Thread(target=self._run_background_loop, name="rig", daemon=True)
                self._background_thread.start()

    def _run_background_loop(self) -> None:
        """While no operation runs, run the preview or refresh the status."""
        while not self._closed.is_set():
            self._background_wakeup.clear()
            if self._owner_thread_id is None:
                with self._busy:
                    if self._preview:
                        self._run_preview()
                    elif not self._closed.is_set():
                        self.rig.refresh_devices()
            self._background_wakeup.wait(_REFRESH_INTERVAL_S)

    def _run_preview(self) -> None:
        rig, last_preview = self.rig, self._preview
        next_delivery_at = 0.0
        rig.stop_requested.clear()
        rig.update_status(activity="Preview")
        try:
            with rig.ensure_cleanup(rig.enter_idle_state):
                while (preview := self._preview) and not self._operation_pending.is_set():
                    last_preview = preview
                    frame = self._acquire_frame(preview.request)
                    if isinstance(rig.clock, VirtualClock):
                        rig.stop_requested.wait(_PREVIEW_INTERVAL_S)
                    # Every frame of a fast ring is read, to drain its buffer, but delivery is rate-limited.
                    if time.monotonic() >= next_delivery_at:
                        next_delivery_at = time.monotonic() + _PREVIEW_INTERVAL_S / 2
                        preview.on_frame(frame)
        except Stopped:
            pass
        except Exception as error:
            self._preview = None
            if last_preview:
                reported_error = (
                    error if isinstance(error, TomoscopeError) else ScanError(f"The preview failed: {error!r}.")
                )
                last_preview.on_error(reported_error)
        finally:
            rig.update_status(activity="")
