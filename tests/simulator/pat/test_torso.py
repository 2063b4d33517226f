import numpy as np
import pytest

import tomoscope
from tomoscope.core.instrument.profile import load_profile
from tomoscope.core.pat_simulation import PatSimulation
from tomoscope.simulator.pat.torso import GRID, TISSUES, Torso
from tomoscope.workflows.live import Listener, Session


@pytest.mark.parametrize("seed", range(3))
def test_sections_fit_field_and_match_ground_truth(seed):
    torso = Torso(PatSimulation(phantom="torso", seed=seed))
    x_mm, y_mm, z_mm = torso.get_ground_truth()["tumour"]["centre_xyz_mm"]
    section, axis_mm = torso.get_section(z_mm), GRID.compute_axes_mm()[0]
    is_in_tumour = np.hypot(axis_mm - x_mm, axis_mm[:, None] - y_mm) < 1
    assert np.median(section.oxygen_saturation[is_in_tumour]) == pytest.approx(TISSUES["tumour"].oxygen_saturation)
    assert not section.body[np.hypot(axis_mm, axis_mm[:, None]) > 12].any()
    assert torso.get_section(34).blood.sum() > 1.5 * torso.get_section(10).blood.sum()  # the liver
    assert not torso.compute_pressure(0, 200, 800).any()


def test_fluence_decreases_with_depth_and_with_blood_or_agent_absorption():
    torso = Torso(PatSimulation(phantom="torso"))
    is_inside = torso.get_section(34).body == 1

    def compute_transmission(wavelength_nm, time_s):
        weights = torso.compute_component_weights(time_s)
        pressure = sum(weight * torso.compute_pressure(index, 34, wavelength_nm) for index, weight in weights.items())
        fluence = pressure[is_inside] / torso.compute_absorption_per_mm(34, wavelength_nm, time_s)[is_inside]
        return fluence.min() / fluence.max()

    assert 0 < compute_transmission(700, 0) < compute_transmission(800, 0) < 0.3
    assert compute_transmission(800, 60) < 0.5 * compute_transmission(800, 0)


def test_agent_arrives_only_after_injection_is_marked(tmp_path):
    profile = load_profile("sim-pat-mouse")
    geometry = profile.geometry.copy_with(positions_mm=profile.geometry.positions_mm[::16])
    profile = profile.copy_with(geometry=geometry, simulation=profile.simulation.copy_with(breathing_mm=0))
    protocol = profile.protocol.copy_with(frames=4, interval_s=5, repeats=1, wavelengths_nm=[800])
    with Session(profile, realtime=False) as session:
        listener = Listener(point=lambda point: session.mark_injected() if point == 2 else None)
        session.run(protocol, tmp_path / "scan.zarr", listener=listener)
    scan = tomoscope.open_scan(tmp_path / "scan.zarr")
    norms = [np.linalg.norm(tomoscope.reconstruct(scan, "ubp", frame=point, pixels=64).image) for point in range(4)]
    assert norms[:3] == pytest.approx([norms[0]] * 3, rel=0.02)
    assert norms[3] > 1.3 * norms[0]
