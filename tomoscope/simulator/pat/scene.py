"""The traces that the elements of a simulated array record for each laser pulse."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import fft

from tomoscope.core.arrays import Array
from tomoscope.core.instrument.geometry import ArrayGeometry
from tomoscope.core.pat_simulation import PatSimulation
from tomoscope.pat.detector_array import transform_to_image_plane
from tomoscope.pat.projector import PathAxis, PixelGrid, Projector, SoundSpeedEllipse
from tomoscope.pat.signals import compute_delay_factors, compute_transducer_gain
from tomoscope.pat.spectra import interpolate_haemoglobin_spectra
from tomoscope.simulator.pat.breathing import compute_breathing_amplitude
from tomoscope.simulator.pat.fluence import SpectralSection
from tomoscope.simulator.pat.phantoms import PHANTOM_GENERATORS, Phantom, PhantomCanvas
from tomoscope.simulator.pat.volumes import create_volume_phantom

GRID = PixelGrid(560, 0.045)
_OVERSAMPLING = 8
_PEAK_COUNTS = 2000.0  # of the strongest trace at 800 nm
_BASELINE_COUNTS = 40.0
_LIVING_PHANTOMS = ("mouse", "torso")
_NOISE_OFFSET_COUNT = 65536  # each pulse's noise is a slice of one long record, at a random offset


def _compute_dye_fraction(grid: PixelGrid) -> Array:
    """Return the dye's relative concentration, (y, 1): a smooth step at y = 0."""
    return np.asarray(0.5 + 0.5 * np.tanh(grid.compute_axes_mm()[1][:, None]))


class PatScene:
    """A thin slice that radiates into a water bath.

    The pressure p(t) is the time derivative of the circular Radon transform divided by the radius, so the signal that
    recovers the initial pressure is "hilbert". Unless the phantom is a `VolumePhantom`, it is the same at every height,
    oxygen saturation rises linearly with x, from 0.5 to 1 across the field, and dye accumulates where y > 0. Of those
    phantoms, only "mouse" has a fluence that depends on the wavelength, and its dye does not attenuate the light.
    """

    def __init__(self, simulation: PatSimulation, geometry: ArrayGeometry, sample_count: int) -> None:
        self.simulation = simulation
        self.geometry = geometry
        self.sample_count = sample_count
        self.speed_m_s = simulation.sound_speed_m_s or geometry.sound_speed_m_s or 1500.0
        self._noise_rng = np.random.default_rng([simulation.seed, 1])
        self.volume = create_volume_phantom(simulation)
        self._fft_length = fft.next_fast_len(sample_count + 512, real=True)
        self._frequency_mhz = fft.rfftfreq(self._fft_length, 1 / geometry.sampling_rate_mhz)
        self._section_height_mm: float | None = None
        self._section_traces: dict[tuple[int, float], Array] = {}  # at that height, by component and wavelength
        self._mouse_traces: dict[float, tuple[Array, Array]] = {}  # of the tissue and the dye, by wavelength

        rig_rng = np.random.default_rng([simulation.rig_seed, 2])
        nominal_mm = np.array(geometry.positions_mm)
        element_count = len(nominal_mm)
        azimuth = np.arctan2(nominal_mm[:, 1], nominal_mm[:, 0])
        radial_directions = np.c_[np.cos(azimuth), np.sin(azimuth), np.zeros(element_count)]
        radial_errors_mm = simulation.radius_error_mm + simulation.ovality_mm * np.cos(2 * azimuth)
        self.positions_mm = nominal_mm + radial_errors_mm[:, None] * radial_directions
        self.positions_mm[:, :2] += rig_rng.normal(0, simulation.position_error_mm, (element_count, 2))
        self.delays_us = simulation.time_zero_error_us + rig_rng.normal(0, simulation.delay_error_us, element_count)
        self.gains = np.exp(rig_rng.normal(0, simulation.gain_error, element_count))
        dead_elements, live_elements = np.split(rig_rng.permutation(element_count), [simulation.dead_elements])
        self.gains[dead_elements] = 0
        self.gains[live_elements[: simulation.reversed_elements]] *= -1

    @cached_property
    def phantom(self) -> Phantom:
        canvas = PhantomCanvas(GRID, np.random.default_rng(self.simulation.seed))
        generate_phantom = PHANTOM_GENERATORS.get(self.simulation.phantom)
        return generate_phantom(canvas) if generate_phantom else Phantom(canvas.create_image())

    @staticmethod
    def get_oxygen_saturation(x_mm: Array) -> Array:
        """Return the true oxygen saturation at `x_mm`, as a fraction."""
        return 0.75 + 0.5 * x_mm / GRID.field_mm

    def compute_dye_signal(self, time_s: float) -> float:
        """Return the dye's signal relative to that of blood at 800 nm: a gamma variate of the time since injection."""
        relative_time = max(time_s, 0.0) / self.simulation.uptake_peak_s
        return float(self.simulation.uptake * (relative_time * np.exp(1 - relative_time)) ** 2)

    def compute_displacement_mm(self, clock_s: float) -> float:
        """Return the sample's displacement along y by breathing. Only an animal breathes."""
        if self.simulation.phantom not in _LIVING_PHANTOMS:
            return 0.0
        return self.simulation.breathing_mm * compute_breathing_amplitude(clock_s, self.simulation.breath_period_s)

    def simulate_traces(
        self,
        wavelength_nm: float,
        time_s: float,
        energy: float = 1.0,
        *,
        height_mm: float | None = None,
        clock_s: float = 0.0,
    ) -> Array:
        """Return int16 counts (elements, samples).

        `time_s` counts from the injection, and `clock_s` sets the phase of breathing. `energy` is the pulse energy
        relative to its nominal value.
        """
        counts = np.zeros((len(self.gains), self.sample_count), np.float32)
        for weight, traces in self._list_components(wavelength_nm, time_s, height_mm):
            counts += np.float32(energy * weight) * traces
        if displacement_mm := self.compute_displacement_mm(clock_s):
            counts = self._displace_traces(counts, displacement_mm)
        counts += self._pickup_trace * np.float32(energy) + np.float32(_BASELINE_COUNTS)
        offset = self._noise_rng.integers(_NOISE_OFFSET_COUNT)
        counts += self._noise_record[offset : offset + counts.size].reshape(counts.shape)
        counts.clip(-32768, 32767, out=counts)
        return np.asarray(np.rint(counts, out=counts), np.int16)

    def get_ground_truth(self) -> dict[str, Any]:
        """Return the phantom and the hidden errors. A positive delay means that the element's signal arrives late."""
        points_mm = self.simulation.points_mm if self.simulation.phantom == "points" else ()
        disc_keys = ("x_mm", "y_mm", "diameter_mm", "strength")
        return {
            "phantom": self.simulation.phantom,
            "seed": self.simulation.seed,
            "discs": [dict(zip(disc_keys, disc, strict=True)) for disc in self.phantom.discs],
            "points_mm": [list(point) for point in points_mm],
            "sound_speed_m_s": self.speed_m_s,
            "positions_mm": self.positions_mm.round(5).tolist(),
            "delays_us": self.delays_us.round(5).tolist(),
            "gains": self.gains.round(4).tolist(),
            **(self.volume.get_ground_truth() if self.volume else {}),
        }

    @cached_property
    def _noise_record(self) -> Array:
        size = len(self.gains) * self.sample_count + _NOISE_OFFSET_COUNT
        return self._noise_rng.standard_normal(size, np.float32) * np.float32(self.simulation.noise_counts)

    @cached_property
    def _pickup_trace(self) -> Array:
        """The laser's electrical interference (samples,), in counts: a damped 4 MHz sinusoid."""
        time_us = self.geometry.delay_us + np.arange(self.sample_count) / self.geometry.sampling_rate_mhz
        ringing = np.sin(2 * np.pi * 4 * time_us) * np.exp(-np.minimum(np.abs(time_us) / 0.3, 40))
        return np.asarray(self.simulation.pickup_counts * ringing * (time_us >= 0), np.float32)

    def _list_components(
        self, wavelength_nm: float, time_s: float, height_mm: float | None
    ) -> list[tuple[float, Array]]:
        """Return the weights and the noise-free counts, (elements, samples), whose weighted sum is one pulse."""
        if self.simulation.phantom == "mouse":
            tissue_traces, dye_traces = self._get_mouse_traces(wavelength_nm)
            return [
                (self._mouse_scale, tissue_traces),
                (self._mouse_scale * self.compute_dye_signal(time_s), dye_traces),
            ]
        if self.volume is None:
            oxy_absorption, deoxy_absorption = interpolate_haemoglobin_spectra([wavelength_nm])[0]
            weights = deoxy_absorption, oxy_absorption - deoxy_absorption, self.compute_dye_signal(time_s)
            return list(zip(weights, self._component_traces, strict=True))
        scale = self._volume_scale
        height_mm = self.volume.reference_height_mm if height_mm is None else height_mm
        component_weights = self.volume.compute_component_weights(time_s)
        self._section_traces = {
            key: traces for key, traces in self._section_traces.items() if key[0] in component_weights
        }
        return [
            (scale * weight, self._get_section_traces(component, height_mm, wavelength_nm))
            for component, weight in component_weights.items()
        ]

    @cached_property
    def _mouse_section(self) -> SpectralSection:
        return SpectralSection(GRID, self.phantom.pressure, self.get_oxygen_saturation(GRID.compute_axes_mm()[0]))

    @cached_property
    def _mouse_scale(self) -> float:
        return _PEAK_COUNTS / float(np.abs(self._get_mouse_traces(800.0)[0]).max() or 1)

    def _get_mouse_traces(self, wavelength_nm: float) -> tuple[Array, Array]:
        """Return the unscaled traces of the tissue and of the dye, whose absorption is the same at every wavelength."""
        if wavelength_nm not in self._mouse_traces:
            assert self.phantom.body is not None
            speed_ratio = self.speed_m_s / (self.simulation.body_sound_speed_m_s or self.speed_m_s)
            body = replace(self.phantom.body, excess_slowness=speed_ratio - 1)
            pressure, relative_fluence = self._mouse_section.compute_pressure(wavelength_nm)
            dye_pressure = self.phantom.pressure * relative_fluence * _compute_dye_fraction(GRID)
            self._mouse_traces[wavelength_nm] = (
                self._project_pressure(GRID, pressure, body),
                self._project_pressure(GRID, dye_pressure, body),
            )
        return self._mouse_traces[wavelength_nm]

    @cached_property
    def _volume_scale(self) -> float:
        assert self.volume is not None
        traces = self._get_section_traces(0, self.volume.reference_height_mm, 800.0)
        return _PEAK_COUNTS / float(np.abs(traces).max() or 1)

    def _get_section_traces(self, component: int, height_mm: float, wavelength_nm: float) -> Array:
        """Only the current height's traces are cached, so that memory does not grow with the slice count."""
        assert self.volume is not None
        if height_mm != self._section_height_mm:
            self._section_height_mm, self._section_traces = height_mm, {}
        key = component, wavelength_nm
        if key not in self._section_traces:
            pressure = self.volume.compute_pressure(component, height_mm, wavelength_nm)
            self._section_traces[key] = self._project_pressure(self.volume.grid, pressure)
        return self._section_traces[key]

    def _displace_traces(self, traces: Array, displacement_mm: float) -> Array:
        """Translate the sample along y. The elements are far from it, so each trace is only shifted in time."""
        path_changes_mm = -displacement_mm * self.positions_mm[:, 1] / np.linalg.norm(self.positions_mm, axis=1)
        factors = compute_delay_factors(1e3 * path_changes_mm / self.speed_m_s, self._frequency_mhz)
        shifted = fft.irfft(fft.rfft(traces, self._fft_length) * factors, self._fft_length)
        return np.ascontiguousarray(shifted[:, : self.sample_count])

    @cached_property
    def _component_traces(self) -> Array:
        """Noise-free counts (3, elements, samples) of the total blood, of its oxygenated fraction and of the dye."""
        simulation = self.simulation
        sources = [(GRID, self.phantom.pressure)]
        if simulation.phantom == "points":
            sources = [(PixelGrid(1, GRID.spacing_mm, point), np.ones((1, 1))) for point in simulation.points_mm]

        traces = np.zeros((3, len(self.gains), self.sample_count), np.float32)
        for grid, pressure in sources:
            fractions = (1, self.get_oxygen_saturation(grid.compute_axes_mm()[0]), _compute_dye_fraction(grid))
            for component, fraction in zip(traces, fractions, strict=True):
                component += self._project_pressure(grid, pressure * fraction)
        traces *= _PEAK_COUNTS / (np.abs(traces[0]).max() or 1)
        return traces

    def _project_pressure(self, grid: PixelGrid, pressure: Array, body: SoundSpeedEllipse | None = None) -> Array:
        """Return the unscaled float32 traces, (elements, samples), of the initial `pressure` on `grid`."""
        if not pressure.any():
            return np.zeros((len(self.gains), self.sample_count), np.float32)
        speed_mm_us = self.speed_m_s / 1e3
        step_mm = speed_mm_us / self.geometry.sampling_rate_mhz / _OVERSAMPLING
        axis = PathAxis(speed_mm_us * self.geometry.delay_us, step_mm, self._fft_length * _OVERSAMPLING)
        integrals = Projector(transform_to_image_plane(self.positions_mm)[0], grid, axis, body).forward(pressure)
        integrals /= np.maximum(axis.compute_paths_mm(), 1, dtype=np.float32)
        spectra = fft.rfft(integrals)[:, : len(self._frequency_mhz)] * self._frequency_response
        return np.asarray(fft.irfft(spectra, self._fft_length)[:, : self.sample_count], np.float32)

    @cached_property
    def _frequency_response(self) -> Array:
        """(elements, frequencies): time derivative, transducer band, amplifier low-pass, gain and delay."""
        centre_mhz, frequency_mhz = self.simulation.centre_mhz, self._frequency_mhz
        response = 1j * frequency_mhz * compute_transducer_gain(frequency_mhz, centre_mhz, self.simulation.bandwidth)
        response *= np.exp(-((frequency_mhz / (2.2 * centre_mhz)) ** 4))
        phase_shifts = np.exp(-2j * np.pi * np.outer(self.delays_us, frequency_mhz))
        return np.asarray(self.gains[:, None] * response * phase_shifts)
