"""The simulated FMT rig: a camera that images the scene through the wheel's filter, at the stage's angle."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, Any

from tomoscope.core.arrays import Array
from tomoscope.core.instrument.devices import AnyWheel, MicroManagerSettings
from tomoscope.core.instrument.profile import FmtProfile
from tomoscope.core.instrument.simulation import FmtRigSimulation
from tomoscope.core.sample import Sample
from tomoscope.drivers.clock import Clock
from tomoscope.drivers.micromanager import get_device_label
from tomoscope.simulator.base import SimulatedDevice, Simulator
from tomoscope.simulator.devices.emccd import SENSOR_SHAPE, Emccd
from tomoscope.simulator.devices.mmcore import IxonCore, WheelCore
from tomoscope.simulator.devices.models import WheelModel
from tomoscope.simulator.devices.motion import SimulatedFw102c

if TYPE_CHECKING:
    from tomoscope.simulator.fmt.scene import FmtScene

_BACKLIGHT_PHOTONS_PER_S = 1e8  # on each pixel, before the filter


class FmtSimulator(Simulator):
    simulation: FmtRigSimulation

    def __init__(self, profile: FmtProfile, clock: Clock) -> None:
        super().__init__(profile, clock, profile.power_mw)
        assert profile.simulation is not None
        self.simulation = profile.simulation
        self._profile = profile
        camera = profile.camera
        row_count, column_count = (size // camera.binning for size in SENSOR_SHAPE)
        self._shape = (camera.roi[3], camera.roi[2]) if camera.roi else (row_count, column_count)
        for dye in profile.dyes:
            if (laser_name := profile.get_laser_name(dye)) != "laser":
                self.lights[laser_name].power_mw = profile.select_dye(dye).power_mw
        self.stage = self._add_stage("stage", profile.stage)
        self.wheel = WheelModel(clock, self.faults)
        self.camera = IxonCore(
            get_device_label("camera", camera), self._capture_frame, self.simulation.starts_warm, clock, self.faults
        )
        self.devices["wheel"] = self._create_wheel_device(profile.wheel)
        self.devices["camera"] = self.camera
        self._seeds: tuple[int, int | None] | None = None
        self._render_light = lru_cache(maxsize=4)(self._render_scene)
        self._sample: Sample | None = None
        self._scenes: dict[str | None, FmtScene] = {}  # by the dye whose channel views the sample
        self.load_sample(profile.sample, {})
        self.set_time_since_injection(self.simulation.since_injection_s or None)
        self.inject_faults(self.simulation.faults)

    def _create_wheel_device(self, settings: AnyWheel) -> SimulatedDevice:
        if isinstance(settings, MicroManagerSettings):
            return WheelCore(get_device_label("wheel", settings), self.wheel)
        return SimulatedFw102c(self.wheel, self.clock, self.faults)

    def load_sample(self, sample: Sample | None, changes: dict[str, Any]) -> None:
        with self._scene_lock:
            simulation = self.simulation.copy_with(**changes)
            if self._seeds and (simulation, sample) == (self.simulation, self._sample):
                return
            self.simulation = simulation
            seeds = simulation.seed, simulation.noise_seed
            if seeds != self._seeds:  # otherwise the generator continues, so that noise is never repeated
                self._seeds = seeds
                self._noise_rng = simulation.create_noise_rng()
            self.sensor = Emccd(simulation.camera_errors, self._shape, self._noise_rng)
            self._sample = sample
            self._scenes.clear()
            self._render_light.cache_clear()

    @property
    def scene(self) -> FmtScene:
        return self._get_scene(None)

    def _get_scene(self, dye: str | None) -> FmtScene:
        from tomoscope.simulator.fmt.scene import FmtScene  # slow to import, and dark frames do not need it

        with self._scene_lock:
            if dye not in self._scenes:
                sample = self._sample or Sample()
                self._scenes[dye] = FmtScene(self.simulation, sample, self._profile.geometry, self._shape, dye)
            return self._scenes[dye]

    def get_ground_truth(self) -> dict[str, Any]:
        devices = self.sensor.get_ground_truth() | {"power_loss": self.simulation.power_loss}
        return {**self.scene.get_ground_truth(), "simulation": self.simulation.dump_scene_fields(), "devices": devices}

    def _render_scene(
        self, angle_deg: float, time_s: float, height_mm: float | None, dye: str | None
    ) -> tuple[Array, Array]:
        """Return excitation and fluorescence (rows, columns) for the laser and emission filter of `dye`."""
        return self._get_scene(dye).render_light(angle_deg, time_s, height_mm)

    def _find_illuminated_dye(self, laser_name: str, slot: int) -> str | None:
        """Return a dye that the laser excites, preferring the one whose emission filter is in `slot`."""
        profile = self._profile
        dyes: list[str | None] = [dye for dye in profile.dyes if profile.get_laser_name(dye) == laser_name]
        if laser_name == "laser":
            dyes.append(None)
        return next((dye for dye in dyes if profile.select_dye(dye).filters.fluorescence.slot == slot), dyes[0])

    def _get_transmissions(self, slot: int, dye: str | None) -> tuple[float, float]:
        """Return the slot's transmission of the excitation and fluorescence of `dye`. An unassigned slot is empty."""
        for filter_dye in (dye, None, *self._profile.dyes):
            filters = self._profile.select_dye(filter_dye).filters
            if slot == filters.fluorescence.slot:
                transmission = filters.fluorescence.transmission if filter_dye == dye else 0.0
                return self.simulation.camera_errors.bleed_through, transmission
            for neutral_filter in (filters.excitation, filters.get_filter("silhouette")):
                if neutral_filter.slot == slot:
                    return neutral_filter.transmission, neutral_filter.transmission
        return 1.0, 1.0

    def _compute_laser_photons(self, laser_name: str, slot: int, start_time: float, end_time: float) -> Array | float:
        energy_mj = self.lights[laser_name].compute_energy_mj(start_time, end_time) * (1 - self.simulation.power_loss)
        if not (energy_mj and self._sample):
            return 0.0
        dye = self._find_illuminated_dye(laser_name, slot)
        time_s = self._get_scene_time_s((start_time + end_time) / 2) if self.simulation.has_kinetics else 0.0
        excitation, fluorescence = self._render_light(round(self.stage.position, 4), time_s, self.height_mm, dye)
        excitation_transmission, fluorescence_transmission = self._get_transmissions(slot, dye)
        return energy_mj * (excitation_transmission * excitation + fluorescence_transmission * fluorescence)

    def _capture_frame(self, start_time: float, end_time: float, em_gain: float, temperature_c: float) -> Array:
        """Return the counts (rows, columns) for the light emitted between two clock times."""
        with self._scene_lock:
            slot, angle_deg = self.wheel.get_slot_in_path(start_time), round(self.stage.position, 4)
            excitation_transmission, _ = self._get_transmissions(slot, None)
            photons: Array | float = 0.0
            for laser_name in self.lights.keys() - {"backlight"}:
                photons = photons + self._compute_laser_photons(laser_name, slot, start_time, end_time)
            backlight = self.lights.get("backlight")
            if backlight and (backlight_s := backlight.compute_energy_mj(start_time, end_time) / backlight.power_mw):
                unoccluded = self.scene.render_silhouette(angle_deg) if self._sample else 1.0
                photons = photons + _BACKLIGHT_PHOTONS_PER_S * backlight_s * excitation_transmission * unoccluded
            return self.sensor.simulate_frame(photons, end_time - start_time, em_gain, temperature_c)
