"""The simulated PAT rig: a pulsed laser, and a ring that records each pulse."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from tomoscope.core.instrument.calibration import compute_water_speed_m_s
from tomoscope.core.instrument.devices import AnyRing, RingSettings
from tomoscope.core.instrument.profile import PatProfile
from tomoscope.core.instrument.simulation import PatRigSimulation
from tomoscope.core.sample import Sample
from tomoscope.core.scan import Scan
from tomoscope.drivers.clock import Clock
from tomoscope.drivers.devices import Pulse, RingDigitiser
from tomoscope.simulator.base import Simulator

if TYPE_CHECKING:
    from tomoscope.simulator.pat.scene import PatScene

_OVERFLOW_DROP_COUNT = 3  # pulses lost in one injected overflow


class PatSimulator(Simulator):
    simulation: PatRigSimulation

    def __init__(self, profile: PatProfile, clock: Clock) -> None:
        super().__init__(profile, clock, 1.0)
        assert profile.simulation is not None
        self.simulation = profile.simulation
        self.ring = SimulatedRing(self, profile.ring)
        self._profile = profile
        self._scene: PatScene | None = None
        self._is_empty = False
        self._noise_rng = self.simulation.create_noise_rng()
        self.inject_faults(self.simulation.faults)

    def open_ring(self, settings: AnyRing, recording: Scan | None = None) -> RingDigitiser:
        return self.ring

    def load_sample(self, sample: Sample | None, changes: dict[str, Any]) -> None:
        with self._scene_lock:
            simulation, is_empty = self.simulation.copy_with(**changes), sample is None
            if (simulation, is_empty) != (self.simulation, self._is_empty):
                self.simulation = simulation
                self._is_empty = is_empty
                self._scene = None

    @property
    def scene(self) -> PatScene:
        with self._scene_lock:
            if self._scene is None:
                self._scene = self._build_scene()
            return self._scene

    def _build_scene(self) -> PatScene:
        from tomoscope.simulator.pat.scene import PatScene  # slow to import, and `doctor` does not need it

        geometry, sample_count = self._profile.geometry, self._profile.samples
        assert geometry is not None
        assert sample_count is not None
        simulation = self.simulation.copy_with(phantom="none") if self._is_empty else self.simulation
        if simulation.bath_c is not None and simulation.sound_speed_m_s is None:
            simulation = simulation.copy_with(sound_speed_m_s=compute_water_speed_m_s(simulation.bath_c))
        scene = PatScene(simulation, geometry, sample_count)
        scene.simulate_traces(800.0, 0.0)  # fills the scene's caches, which is slow, before the laser is switched on
        return scene

    def get_ground_truth(self) -> dict[str, Any]:
        return {
            **self.scene.get_ground_truth(),
            "simulation": self.simulation.dump_scene_fields(),
            "devices": {"power_loss": self.simulation.power_loss},
        }

    def simulate_pulse(self, counter: int, wavelength_nm: float, pulse_time: float) -> Pulse:
        """Simulate one pulse. The energy meter is at the laser, so it measures the jitter but not `power_loss`."""
        with self._scene_lock:
            simulation = self.simulation
            relative_energy = float(self._noise_rng.normal(1, simulation.energy_jitter))
            delivered_energy = relative_energy * (1 - simulation.power_loss)
            scene_time_s = self._get_scene_time_s(pulse_time)
            traces = self.scene.simulate_traces(
                wavelength_nm, scene_time_s, delivered_energy, height_mm=self.height_mm, clock_s=pulse_time
            )
        if channels := self._profile.ring.channels:
            channel_traces = np.zeros((max(channels) + 1, traces.shape[1]), traces.dtype)
            channel_traces[list(channels)] = traces
            traces = channel_traces
        energy_mj = relative_energy * simulation.pulse_energy_mj
        age_s = max(self.clock.now() - pulse_time, 0.0)
        return Pulse(counter, traces, wavelength_nm, energy_mj, simulation.bath_c, age_s)


class SimulatedRing(RingDigitiser):
    """An optically triggered digitiser: it records while the laser emits, and buffers unread pulses."""

    identity = "simulated ring"
    BUFFER_FRAMES = 128

    def __init__(self, simulator: PatSimulator, settings: RingSettings) -> None:
        self._simulator = simulator
        self._period_s = 1 / settings.rate_hz
        self._wavelengths_nm: tuple[float, ...] = ()
        self._counter = self._start_counter = 0
        self._next_pulse_time: float | None = None

    def start(self, wavelengths_nm: tuple[float, ...]) -> None:
        _ = self._simulator.scene  # built on first access
        self._wavelengths_nm = wavelengths_nm
        self._start_counter = self._counter
        self._next_pulse_time = None

    def read(self, timeout_s: float) -> Pulse | None:
        simulator, clock, faults = self._simulator, self._simulator.clock, self._simulator.faults
        if (
            not self._wavelengths_nm
            or not simulator.lights["laser"].is_illuminating
            or faults.is_active("ring", "stops")
        ):
            self._next_pulse_time = None
            clock.sleep(timeout_s)
            return None
        due_time = self._next_pulse_time  # read once: a server calls `start` from another thread
        if due_time is None:
            due_time = self._next_pulse_time = clock.now() + self._period_s
        wait_s = due_time - clock.now()
        if wait_s > 0:
            clock.sleep(min(wait_s, timeout_s))
        if wait_s > timeout_s:
            return None
        dropped_count = max(int(-wait_s / self._period_s) - self.BUFFER_FRAMES, 0)
        if faults.consume_fault("ring", "overflow"):
            dropped_count += _OVERFLOW_DROP_COUNT
            clock.sleep(_OVERFLOW_DROP_COUNT * self._period_s)
        pulse_time = due_time + dropped_count * self._period_s
        self._counter += dropped_count + 1
        self._next_pulse_time = pulse_time + self._period_s
        wavelength_index = (self._counter - self._start_counter - 1) % len(self._wavelengths_nm)
        pulse = simulator.simulate_pulse(self._counter, self._wavelengths_nm[wavelength_index], pulse_time)
        faults.count_step()
        return pulse

    def stop(self) -> None:
        self._wavelengths_nm = ()

    def close(self) -> None:
        self.stop()
