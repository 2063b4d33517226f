"""The PAT instrument: a pulsed laser and the digitiser of a ring array."""

from collections.abc import Callable
from statistics import fmean

import numpy as np

from tomoscope.acquisition.rig import INTERLOCK_INTERVAL_S, Rig
from tomoscope.acquisition.status import Frame
from tomoscope.core.arrays import Array
from tomoscope.core.channels import SINOGRAM
from tomoscope.core.errors import DeviceError, InputError
from tomoscope.core.instrument.devices import ReplaySettings
from tomoscope.core.instrument.geometry import ArrayGeometry
from tomoscope.core.instrument.profile import PatProfile
from tomoscope.core.protocol import PatProtocol
from tomoscope.core.scan import FrameRecord, Scan
from tomoscope.drivers.connections import Connections
from tomoscope.drivers.devices import Pulse, RingDigitiser
from tomoscope.drivers.stream import StreamRing
from tomoscope.pat.detector_array import select_element_indices
from tomoscope.storage.opening import open_scan

_WAVELENGTH_TOLERANCE_NM = 0.5
_MAX_CYCLE_PULSES = 256  # the longest wavelength cycle of a tunable laser


def open_recording(profile: PatProfile) -> Scan | None:
    """Open the recording that the profile replays, if there is one."""
    if profile.simulated or not isinstance(profile.ring, ReplaySettings):
        return None
    recording = open_scan(profile.ring.recording)
    if not recording.records(SINOGRAM):
        raise InputError(f"{profile.ring.recording} holds no photoacoustic frames to replay.")
    return recording


def get_array_geometry(profile: PatProfile) -> ArrayGeometry:
    assert profile.geometry is not None, "PatPlanner.resolve_profile fills in the geometry"
    return profile.geometry


def select_elements(profile: PatProfile, protocol: PatProtocol) -> Array:
    """Return the indices of the elements that the protocol records."""
    element_count = len(get_array_geometry(profile).positions_mm)
    if (protocol.projections or 0) > element_count:
        raise InputError(
            f"This ring has {element_count} elements, so it cannot give {protocol.projections} projections."
        )
    return select_element_indices(element_count, protocol.projections or element_count)


class PatRig(Rig[PatProfile]):
    def __init__(self, profile: PatProfile, connections: Connections) -> None:
        super().__init__(profile, connections)
        self.recording = open_recording(profile)
        self.dropped_count = 0  # pulses lost since the rig was opened
        self._ring = self._add_device(
            "ring", lambda: connections.open_ring(profile.ring, self.recording), self._refresh_ring
        )
        self._active_wavelengths_nm: tuple[float, ...] | None = None  # None while the ring is stopped
        self._last_counter: int | None = None

    @property
    def ring(self) -> RingDigitiser:
        return self._ring.get_driver()

    def _refresh_ring(self) -> None:
        ring = self.ring
        # A simulator's sender connects only when recording starts.
        is_awaiting_sender = isinstance(ring, StreamRing) and not self.profile.simulated and not ring.is_connected
        self.set_device_status("ring", "no sender has connected yet" if is_awaiting_sender else "ready")

    def _list_idle_steps(self) -> list[Callable[[], None]]:
        return [self._stop_ring]

    def _stop_ring(self) -> None:
        if self._active_wavelengths_nm and self.status.devices["ring"].ok:
            self.set_device_status("ring", "ready")
        self._active_wavelengths_nm = None
        self.ring.stop()

    def end_step(self) -> None:
        self.enter_idle_state()  # buffered pulses would be stale by the next step

    def acquire_frame(self, protocol: PatProtocol) -> Frame:
        """Acquire the next sinogram. The laser stays on until `enter_idle_state`."""
        while True:
            try:
                return self._collect_frame(protocol)
            except DeviceError as error:
                if error.code != "light_cutoff":
                    raise
                self.warnings.append(f"{error} The series has a gap.")
                self.enter_idle_state()

    def _start_recording(self, wavelengths_nm: tuple[float, ...]) -> None:
        self.enter_idle_state()
        if self.profile.laser:
            self.switch_light_on("laser", None)
        self.ring.start(wavelengths_nm)  # discards every pulse that was queued before now
        self._active_wavelengths_nm = wavelengths_nm
        self._last_counter = None
        self.set_device_status("ring", "recording")
        if self.profile.laser and not self.recording:
            self._read_pulse()  # discarded: it may have been in transit since before the light was on

    def _read_pulse(self) -> Pulse:
        def poll_pulse() -> Pulse | None:
            pulse = self.ring.read(INTERLOCK_INTERVAL_S / 2)
            return pulse if pulse and pulse.counter != self._last_counter else None  # a repeated counter is stale

        timeout_s = self.profile.ring.timeout_s
        timeout_error = DeviceError(
            "ring", f"sent no new frame for {timeout_s:g} s. Check the digitiser, its sender and its trigger."
        )
        pulse = self.wait_until(poll_pulse, timeout_s, timeout_error, interval_s=0)
        # A pulse is valid once the interlock has been read after it. One reading covers all pulses buffered by then.
        self.check_active_light(max_age_s=pulse.age_s)
        if self._last_counter is not None:
            self.dropped_count += max(pulse.counter - self._last_counter - 1, 0)
        self._last_counter = pulse.counter
        return pulse

    def _collect_frame(self, protocol: PatProtocol) -> Frame:
        """Read pulses until there is one for each of the protocol's wavelengths."""
        requested_nm, settings = protocol.wavelengths_nm, self.profile.ring
        elements = select_elements(self.profile, protocol)
        if self._active_wavelengths_nm != requested_nm:
            self._start_recording(requested_nm)
        pulses: dict[float, Pulse] = {}
        pulse_times: dict[float, float] = {}
        received_nm: set[float] = set()
        cycle_length = min(2 + round(settings.timeout_s * settings.rate_hz), _MAX_CYCLE_PULSES)
        for _ in range(len(requested_nm) * cycle_length):
            pulse = self._read_pulse()
            if pulse.wavelength_nm is None and len(requested_nm) > 1:
                raise DeviceError("ring", "sends frames without their wavelength, so only one can be recorded.")
            pulse_nm = pulse.wavelength_nm or requested_nm[0]
            received_nm.add(pulse_nm)
            for wavelength_nm in requested_nm:
                if abs(wavelength_nm - pulse_nm) <= _WAVELENGTH_TOLERANCE_NM:
                    pulses[wavelength_nm] = pulse
                    pulse_times[wavelength_nm] = self.clock.now() - pulse.age_s
            if len(pulses) == len(requested_nm):
                ordered_pulses = [pulses[wavelength_nm] for wavelength_nm in requested_nm]
                return self._build_frame(ordered_pulses, elements, fmean(pulse_times.values()))
        received_text, missing_text = (
            _format_wavelengths(received_nm),
            _format_wavelengths(set(requested_nm) - set(pulses)),
        )
        raise DeviceError(
            "ring", f"sends {received_text} nm, but never {missing_text} nm. Match the protocol to the laser."
        )

    def _check_trace_shape(self, pulse: Pulse) -> None:
        """With a channel map, the digitiser may send more rows than the map uses."""
        channel_map, sample_count = self.profile.ring.channels, self.profile.samples
        row_count = max(channel_map) + 1 if channel_map else len(get_array_geometry(self.profile).positions_mm)
        shape = np.shape(pulse.traces)
        if shape[1:] != (sample_count,) or (shape[0] < row_count if channel_map else shape[0] != row_count):
            actual_shape_text = " x ".join(map(str, shape))
            raise DeviceError(
                "ring", f"sends {actual_shape_text} samples, but the profile describes {row_count} x {sample_count}."
            )

    def _build_frame(self, pulses: list[Pulse], elements: Array, clock_time: float) -> Frame:
        """Stack the traces of `elements` into a sinogram (wavelengths, elements, samples)."""
        for pulse in pulses:
            self._check_trace_shape(pulse)
        channel_map = self.profile.ring.channels
        rows = np.asarray(channel_map)[elements] if channel_map else elements
        data = np.empty((len(pulses), len(rows), self.profile.samples or 0), pulses[0].traces.dtype)
        for pulse, plane in zip(pulses, data, strict=True):
            pulse.traces.take(rows, axis=0, out=plane, mode="clip")  # `rows` is in range; "raise" would copy twice
        energies_mj = [pulse.energy_mj for pulse in pulses if pulse.energy_mj is not None]
        temperature_c = pulses[-1].temperature_c
        self.update_status(temperature_c=temperature_c)
        record = FrameRecord(
            time_s=clock_time,
            full_scale=np.iinfo(data.dtype).max if data.dtype.kind == "i" else None,
            pulse_energy_mj=tuple(energies_mj) if len(energies_mj) == len(pulses) else None,
            temperature_c=temperature_c,
            height_mm=self.height_axis.coordinate if self.height_axis else None,
        )
        return Frame(SINOGRAM, data, record)


def _format_wavelengths(wavelengths_nm: set[float]) -> str:
    return ", ".join(f"{wavelength_nm:g}" for wavelength_nm in sorted(wavelengths_nm))
