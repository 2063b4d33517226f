import numpy as np
import pytest

from tomoscope import InputError
from tomoscope.core.instrument.profile import load_profile
from tomoscope.fmt.geometry.grid import VoxelGrid
from tomoscope.simulator.fmt.scene import FmtScene

PROFILE = load_profile("sim-torso")
GEOMETRY = PROFILE.geometry.copy_with(pixel_mm=0.88, axis_column=31.5, base_row=60)
TUMOUR = {"site": "deep", "height_mm": 18, "diameter_mm": 5, "pmol": 100}


def build_scene(sample=PROFILE.sample, **simulation):
    return FmtScene(PROFILE.simulation.copy_with(**simulation), sample, GEOMETRY, (64, 64))


@pytest.mark.parametrize(("dose", "organ"), [("renal", "left kidney"), ("hepatic", "liver")])
def test_dose_concentrates_in_its_organ(dose, organ):
    def compute_ratio_to_lungs(dose):
        organs_pmol = build_scene(dose=dose, tumours="none").get_ground_truth()["organs_pmol"]
        return organs_pmol[organ] / organs_pmol["lungs"]

    assert compute_ratio_to_lungs(dose) > 2 * compute_ratio_to_lungs({"renal": "hepatic", "hepatic": "renal"}[dose])


def test_dye_arrives_after_injection_and_clears_with_its_half_life():
    scene = build_scene(uptake_s=10, half_life_s=1000)
    baseline_signal, uptake_signal, peak_signal, clearance_signal = (
        scene.render_light(0, time_s)[1].sum() for time_s in (0, 10, 200, 1200)
    )
    assert baseline_signal == pytest.approx(build_scene(dose="none").render_light(0, 200)[1].sum(), rel=1e-5)
    assert 0 < baseline_signal < peak_signal / 2
    assert (clearance_signal - baseline_signal) / (peak_signal - baseline_signal) == pytest.approx(0.5, rel=1e-3)
    assert (uptake_signal - baseline_signal) / (peak_signal - baseline_signal) == pytest.approx(
        (1 - np.exp(-1)) * 2**0.19, rel=1e-3
    )


def test_baseline_sample_contains_no_dye():
    truth = build_scene(PROFILE.sample.copy_with(baseline=True)).get_ground_truth()
    assert [tumour["pmol"] for tumour in truth["tumours"]] == [0, 0]
    assert not any(truth["organs_pmol"].values())


def test_tumour_and_organs_follow_a_new_pose():
    flank_tumour = {"height_mm": 24, "diameter_mm": 8, "pmol": 50}
    scenes = [
        build_scene(seed=3, pose_seed=pose_seed, tumours=[TUMOUR, flank_tumour], half_life_s=None)
        for pose_seed in (None, 1)
    ]
    original_truth, reposed_truth = (scene.get_ground_truth() for scene in scenes)
    centres_mm = np.array(
        [[tumour["centre_xyz_mm"] for tumour in truth["tumours"]] for truth in (original_truth, reposed_truth)]
    )
    assert centres_mm[0, :, 2] == pytest.approx([18, 24])
    assert np.linalg.norm(centres_mm[1] - centres_mm[0], axis=1).min() > 1
    depths_mm = [scene.body.compute_depth_mm(centres) for scene, centres in zip(scenes, centres_mm, strict=True)]
    assert depths_mm[1] == pytest.approx(depths_mm[0], abs=0.3)
    assert [tumour["pmol"] for tumour in reposed_truth["tumours"]] == pytest.approx([100, 50])
    assert reposed_truth["organs_pmol"]["liver"] == pytest.approx(original_truth["organs_pmol"]["liver"], rel=0.03)


def test_tumour_signal_matches_a_voxel_integral_and_exceeds_it_by_the_emission_optics():
    scene = build_scene(tumours=[TUMOUR], muscle_pmol_per_mm3=0, pose_seed=2)
    mouse, body = scene.injected_mouse, scene.body
    centre_mm = np.array(scene.get_ground_truth()["tumours"][0]["centre_xyz_mm"])
    source_mm = body.intersect_rays(0.0, np.zeros(1), np.array([18.0]))[0]
    detectors_mm = body.intersect_rays(np.pi, np.array([-4.0, 0, 4]), np.full(3, 18.0))[0]
    grid = VoxelGrid.from_bounds(centre_mm - 3, centre_mm + 3, 0.4)
    is_tumour = np.linalg.norm(grid.compute_points() - centre_mm, axis=-1) < 2.5
    yield_per_mm = 0.1 * is_tumour / is_tumour.sum() / 0.4**3
    expected = body.compute_fluorescence(source_mm.repeat(3, 0), detectors_mm, grid, yield_per_mm)
    nodal_amounts = mouse.compute_dose_loads("targeted").astype(np.float32)[:, None]
    assert nodal_amounts.sum() == pytest.approx(0.1, rel=1e-3)
    points_mm, amounts_mm2 = mouse.list_dye_sources("targeted", 0.5)
    dye_mm2 = amounts_mm2 - mouse.list_dye_sources("targeted", 0)[1]
    assert dye_mm2 @ points_mm / 0.05 == pytest.approx(centre_mm, abs=0.1)
    ratios = mouse.compute_fluences(source_mm[0], detectors_mm, nodal_amounts)[1] / expected
    assert ratios == pytest.approx([1.3] * 3, abs=0.25)


def test_tumour_outside_the_mouse_is_rejected():
    with pytest.raises(InputError, match="outside the mouse"):
        build_scene(tumours=[{"centre_xyz_mm": (40, 0, 20)}])
