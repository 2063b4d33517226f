"""The ring fit, on analytic traces with faults that the simulator does not model."""

import numpy as np
import pytest

from tomoscope.calibration.fit_report import FitError
from tomoscope.calibration.pat.ring import fit_ring
from tomoscope.core.instrument.geometry import ArrayGeometry
from tomoscope.pat.detector_array import build_circle_positions

SOURCES_MM = np.array([(x, y) for x in (-12, 0, 12) for y in (-12, 0, 12)], float)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


class SyntheticArc:
    """An arc of 64 elements whose pulse is neither symmetric nor antisymmetric."""

    def __init__(self, rng):
        nominal_mm = build_circle_positions(np.radians(np.linspace(0, 270, 64)), 40)
        self.rng = rng
        self.nominal = ArrayGeometry(positions_mm=nominal_mm.tolist(), sampling_rate_mhz=40, delay_us=5)
        self.positions_mm = nominal_mm[:, :2] + rng.normal(0, 0.15, (64, 2))
        self.delays_us = rng.normal(-0.8, 0.03, 64)
        self.gains = rng.uniform(0.6, 1.4, 64)
        self.gains[[3, 40]], self.gains[17] = 0, -1

    def compute_times_us(self, sources_mm, speed_m_s):
        return np.linalg.norm(self.positions_mm - sources_mm[:, None], axis=-1) / speed_m_s * 1e3 + self.delays_us

    def simulate_traces(self, sources_mm, speed_m_s):
        lags_us = 5 + np.arange(1600) / 40 - self.compute_times_us(sources_mm, speed_m_s)[..., None]
        pulses = np.exp(-np.minimum((lags_us / 0.15) ** 2, 50)) * np.cos(2 * np.pi * 4 * lags_us + 1)
        pulses /= np.linalg.norm(self.positions_mm - sources_mm[:, None], axis=-1, keepdims=True)
        return 20000 * self.gains[:, None] * pulses + self.rng.normal(2048, 8, lags_us.shape)


@pytest.mark.parametrize(("speed_m_s", "temperature_c"), [(1509.1, 30), (1400, 30), (1470, None)])
def test_ring_fit_recovers_an_arc_in_water_and_in_other_couplants(rng, speed_m_s, temperature_c):
    arc = SyntheticArc(rng)
    fit = fit_ring(arc.simulate_traces(SOURCES_MM, speed_m_s), SOURCES_MM, arc.nominal, temperature_c).fit
    field_mm, is_live = rng.uniform(-12, 12, (50, 2)), arc.gains != 0
    distances_mm = np.linalg.norm(np.array(fit.positions_mm)[:, :2] - field_mm[:, None], axis=-1)
    times_us = distances_mm / fit.sound_speed_m_s * 1e3 + fit.time_zero_us + fit.delays_us
    assert np.abs(times_us - arc.compute_times_us(field_mm, speed_m_s))[:, is_live].max() < 0.02
    assert fit.sound_speed_m_s == pytest.approx(speed_m_s, abs=1)
    assert fit.gains == pytest.approx(arc.gains / np.median(np.abs(arc.gains[is_live])), abs=0.08)


def test_ring_fit_tolerates_small_source_errors_and_rejects_large_ones(rng):
    arc = SyntheticArc(rng)
    jittered_mm = SOURCES_MM + rng.normal(0, 0.1, SOURCES_MM.shape)
    report = fit_ring(arc.simulate_traces(jittered_mm, 1509.1), SOURCES_MM, arc.nominal, 30)
    assert report.problem is None
    assert report.fit.residual < 3
    displaced_mm = SOURCES_MM + 1.5 * (np.arange(9) == 2)[:, None]
    assert "(-12.0, 12.0)" in fit_ring(arc.simulate_traces(displaced_mm, 1509.1), SOURCES_MM, arc.nominal, 30).problem
    with pytest.raises(FitError, match="No point source"):
        fit_ring(rng.normal(0, 8, (9, 64, 1600)), SOURCES_MM, arc.nominal, 30)
