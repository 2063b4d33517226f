import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tomoscope import InputError, load_result, open_scan, unmix
from tomoscope.core.pat_simulation import PatSimulation
from tomoscope.core.scan import FrameRecord, ScanHeader
from tomoscope.pat.detector_array import build_paper_ring
from tomoscope.pat.spectra import BLOOD_HAEMOGLOBIN_MOL_L
from tomoscope.simulator.pat.scene import PatScene
from tomoscope.simulator.pat.torso import GRID, Torso
from tomoscope.simulator.pat_scan import SimulatedScan
from tomoscope.storage.store.writer import ScanWriter
from tomoscope.workflows.reconstruct import repeat_reconstruction

SATURATIONS = (0.75, 0.25)
MOUSE = PatSimulation(phantom="torso")
MOUSE_WAVELENGTHS_NM = (700.0, 730.0, 760.0, 800.0, 850.0)
MOUSE_OPTIONS = {"method": "ubp", "sound_speed_m_s": 1500.0, "pixels": GRID.pixels}


@pytest.fixture
def blood_scan(ring):
    """A point of blood with falling saturation, at 700 and 850 nm, by Prahl's coefficients."""
    header = ScanHeader(modality="pat", geometry=ring[0], wavelengths_nm=(700, 850))
    with ScanWriter.create_scan("blood.zarr", header) as writer:
        for point, saturation in enumerate(SATURATIONS):
            absorbed = np.array([[290, 1794.28], [1058, 691.32]]) @ (saturation, 1 - saturation)
            writer.append_frame(
                "sinogram", np.multiply.outer(absorbed, ring[1]), FrameRecord(point=point, time_s=point)
            )
    return writer.path


def test_time_course_uses_the_stored_component(cli, blood_scan, small_image_options):
    images = cli("unmix", blood_scan, *small_image_options, "--json").json()["images"]
    peaks = {name: np.nanmax(load_result(blood_scan, fields["result"]).image) for name, fields in images.items()}
    assert peaks["sO2"] == pytest.approx(0.75, rel=1e-3)
    assert peaks["HbO2"] / peaks["HbT"] == pytest.approx(0.75, rel=1e-3)
    assert peaks["Hb"] / peaks["HbT"] == pytest.approx(0.25, rel=1e-3)
    assert load_result(blood_scan).residual is None
    assert "sO2 from ubp" in cli("info", blood_scan).out

    def export_means(*options):
        assert cli("export", blood_scan, "-o", "numbers.csv", "--overwrite", *options).status == 0
        rows = csv.DictReader(Path("numbers.csv").read_text("utf-8-sig").splitlines())
        return [float(row["value"]) for row in rows if (row["quantity"], row["name"]) == ("mean", "above half maximum")]

    assert export_means() == pytest.approx(SATURATIONS, rel=1e-3)
    first_mean, second_mean = export_means("--result", images["Hb"]["result"])
    assert second_mean / first_mean == pytest.approx(3, rel=1e-3)


def test_invalid_unmixing_is_rejected_without_storing(cli, blood_scan, pat_scan, read_files, small_image_options):
    initial_contents = read_files(blood_scan)
    for arguments in ([pat_scan()], [blood_scan, "--wavelength-nm", 700, "--wavelength-nm", 800]):
        process = cli("unmix", *arguments, *small_image_options)
        assert process.status == 2
        assert "wavelength" in process.err or "800 nm" in process.err
    assert read_files(blood_scan) == initial_contents


def test_default_correction_recovers_mouse_phantom_saturation():
    scan = SimulatedScan(PatSimulation(phantom="mouse", seed=4), wavelengths_nm=(700.0, 850.0))
    saturation = unmix(scan, pixels=128)["sO2"]
    errors = saturation.image - scan.scene.get_oxygen_saturation(saturation.axes_mm()[1])
    assert saturation.options["fluence_corrected"]
    assert np.nanmean(np.abs(errors)) < 0.04


def test_absorbers_without_a_body_are_not_corrected():
    scan = SimulatedScan(PatSimulation(phantom="discs"), build_paper_ring()[::4], (700.0, 760.0, 850.0))
    saturation = unmix(scan, method="ubp", pixels=128)["sO2"]
    assert (saturation.component, saturation.quantity) == ("sO2", "oxygen_saturation")
    assert not saturation.options["fluence_corrected"]
    assert saturation.body is None
    axis_mm = saturation.axes_mm()[0]
    for x_mm, y_mm, *_ in scan.scene.phantom.discs:
        actual = saturation.image[abs(axis_mm - y_mm).argmin(), abs(axis_mm - x_mm).argmin()]
        assert actual == pytest.approx(scan.scene.get_oxygen_saturation(x_mm), abs=0.04)


@pytest.mark.parametrize("noise_counts", [0, 10])
def test_empty_bath_has_no_saturation(noise_counts):
    scan = SimulatedScan(PatSimulation(phantom="points"), build_paper_ring()[::4], (700.0, 760.0, 850.0))
    scan.sinogram = np.random.default_rng(0).normal(0, noise_counts, scan.sinogram.shape).astype(np.float32)
    saturation = unmix(scan, method="ubp", pixels=128, sound_speed_m_s=1500)["sO2"]
    assert np.isnan(saturation.image).all()
    assert not saturation.measured.any()


def test_stored_agent_is_repeated_without_its_file(cli, ring, small_image_options):
    wavelengths_nm = (700, 756, 850)
    extinction = np.array([[290, 1794.28, 1000], [562, 1560.48, 9000], [1058, 691.32, 2000]])
    header = ScanHeader(modality="pat", geometry=ring[0], wavelengths_nm=wavelengths_nm)
    with ScanWriter.create_scan("agent.zarr", header) as writer:
        for point, agent_fraction in enumerate((0.1, 0.3)):
            traces = np.multiply.outer(extinction @ (0.7, 0.3, agent_fraction), ring[1])
            writer.append_frame("sinogram", traces, FrameRecord(point=point, time_s=point))
    table = Path("my dye.csv")
    table.write_text("wavelength_nm,extinction\n700,1000\n756,9000\n850,2000\n")
    process = cli(
        "unmix", writer.path, "--spectra", "HbO2", "--spectra", "Hb", "--spectra", table, *small_image_options, "--json"
    )
    images = process.json()["images"]
    assert list(images) == ["HbO2", "Hb", "my dye", "HbT", "sO2"]
    table.unlink()
    agent, total = (load_result(writer.path, images[name]["result"]) for name in ("my dye", "HbT"))
    assert agent.image.max() / total.image.max() == pytest.approx(0.1, rel=1e-3)
    later_result = repeat_reconstruction(open_scan(writer.path), agent, 1)
    assert later_result.image.max() / total.image.max() == pytest.approx(0.3, rel=1e-3)


def test_spectra_without_haemoglobin_give_no_saturation(cli, blood_scan, small_image_options):
    process = cli("unmix", blood_scan, "--spectra", "melanin", "--spectra", "water", *small_image_options, "--json")
    assert list(process.json()["images"]) == ["melanin", "water"]


@pytest.mark.parametrize("options", [{"water_path_mm": -1}, {"correct_fluence": "maybe"}, {"spectra": "ICG"}])
def test_invalid_option_is_named(blood_scan, options):
    with pytest.raises(InputError, match=next(iter(options))):
        unmix(open_scan(blood_scan), **options)


@pytest.fixture(scope="module")
def mouse_scan(tmp_path_factory):
    """Two slices of the simulated mouse, before its injection and 60 s after."""
    geometry = SimulatedScan(PatSimulation(phantom="points"), build_paper_ring()[::2]).header.geometry
    scene = PatScene(MOUSE, geometry, 1600)
    header = ScanHeader(modality="pat", geometry=geometry, wavelengths_nm=MOUSE_WAVELENGTHS_NM)
    with ScanWriter.create_scan(tmp_path_factory.mktemp("mouse") / "mouse.zarr", header) as writer:
        for point, time_s in enumerate((0, 60)):
            for height_mm in (22, 34):
                traces = [scene.simulate_traces(nm, time_s, height_mm=height_mm) for nm in MOUSE_WAVELENGTHS_NM]
                record = FrameRecord(point=point, time_s=time_s, height_mm=height_mm)
                writer.append_frame("sinogram", np.stack(traces), record)
    return open_scan(writer.path)


@pytest.fixture(scope="module")
def mouse_images(mouse_scan):
    return unmix(mouse_scan, **MOUSE_OPTIONS)


@pytest.mark.parametrize(("plane", "height_mm"), [(0, 22), (1, 34)])
def test_saturation_of_a_stack_matches_ground_truth(mouse_images, plane, height_mm):
    saturation = mouse_images["sO2"]
    expected = Torso(MOUSE).get_section(height_mm).oxygen_saturation
    is_tissue = np.isfinite(expected)
    assert saturation.axes == ("z", "y", "x")
    assert np.array_equal(saturation.measured, np.isfinite(saturation.image))
    assert saturation.measured[plane][is_tissue].mean() > 0.95
    assert (saturation.body[plane] == is_tissue).mean() > 0.98
    assert not mouse_images["HbT"].image[~saturation.body].any()
    errors = abs(saturation.image[plane] - expected)
    is_compared = np.isfinite(errors)
    assert errors[is_compared].mean() < 0.055
    assert 0.85 < (errors < 2 * saturation.uncertainty[plane])[is_compared].mean() < 0.995


def test_correction_recovers_the_tumour_and_the_deep_liver(mouse_scan, mouse_images):
    torso = Torso(MOUSE)
    is_tumour = np.isclose(torso.get_section(22).oxygen_saturation, 0.4, atol=0.01)
    assert np.nanmean(mouse_images["sO2"].image[0][is_tumour]) == pytest.approx(0.4, abs=0.04)

    blood = torso.get_section(34).blood
    axis_mm = GRID.compute_axes_mm()[0]
    is_liver, is_deep = (blood > 0.1) & (blood < 0.2), np.hypot(axis_mm, axis_mm[:, None]) < 3

    def compute_depth_ratio(total):
        return np.median((total / np.maximum(blood, 0.1))[is_liver & is_deep]) / np.median(
            (total / np.maximum(blood, 0.1))[is_liver & ~is_deep]
        )

    uncorrected = unmix(mouse_scan, correct_fluence=False, height_mm=34, **MOUSE_OPTIONS)["HbT"]
    assert compute_depth_ratio(uncorrected.image) < 0.5
    assert compute_depth_ratio(mouse_images["HbT"].image[1]) == pytest.approx(1, abs=0.25)


def test_agent_is_a_molar_ratio_and_absent_before_the_injection(mouse_scan):
    options = {"spectra": ["HbO2", "Hb", "ICG"], "height_mm": 34, **MOUSE_OPTIONS}
    pre_injection, post_injection = (unmix(mouse_scan, frame=frame, **options) for frame in (0, 1))
    torso = Torso(MOUSE)
    section = torso.get_section(34)
    is_liver = section.agent_retention > 0.24
    in_blood_um, retained_um = torso.compute_agent_um(60)
    agent_um = (in_blood_um * section.blood + retained_um * section.agent_retention)[is_liver].sum()
    expected = 1e-6 * agent_um / (BLOOD_HAEMOGLOBIN_MOL_L * section.blood[is_liver].sum())
    assert post_injection["ICG"].image[is_liver].sum() / post_injection["HbT"].image[is_liver].sum() == pytest.approx(
        expected, rel=0.3
    )
    assert abs(pre_injection["ICG"].image[is_liver].mean()) < 0.03 * post_injection["ICG"].image[is_liver].mean()


def test_magnified_field_preserves_the_correction(mouse_scan, mouse_images):
    full_field_result = mouse_images["sO2"]
    options = MOUSE_OPTIONS | {"pixels": 80, "field_mm": 80 * GRID.spacing_mm, "height_mm": 34}
    magnified_result = unmix(mouse_scan, water_path_mm=full_field_result.options["water_path_mm"], **options)["sO2"]
    assert np.nanmean(abs(magnified_result.image - full_field_result.image[1, 120:200, 120:200])) < 0.005


def test_repeat_reuses_the_water_path_and_reproduces_the_image(mouse_scan, mouse_images):
    original_result = mouse_images["sO2"]
    repeated_result = repeat_reconstruction(mouse_scan, original_result, 0)
    assert repeated_result.options == original_result.options
    assert np.nanmean(abs(repeated_result.image - original_result.image)) < 0.002


def test_concentration_is_proportional_to_pressure():
    scan = SimulatedScan(MOUSE, build_paper_ring()[::4], (700.0, 760.0, 850.0))
    options = MOUSE_OPTIONS | {"pixels": 64}
    scan.sinogram = scan.sinogram.astype(np.float32)
    total = unmix(scan, **options)["HbT"]
    scan.sinogram *= 1e-6
    assert total.options["fluence_corrected"]
    np.testing.assert_allclose(1e6 * unmix(scan, **options)["HbT"].image, total.image, atol=1e-3 * total.image.max())


def test_measured_mouse_has_a_repeatable_saturation(shared, tmp_path):
    recording = open_scan(shared / "data/pat/mouse-arc.hdf5")
    header, traces = recording.header, recording.read("sinogram", 0)
    maps = []
    for index, elements in enumerate((slice(None), slice(0, None, 2), slice(1, None, 2))):
        geometry = header.geometry.copy_with(positions_mm=header.geometry.positions_mm[elements])
        with ScanWriter.create_scan(tmp_path / f"{index}.zarr", header.copy_with(geometry=geometry)) as writer:
            writer.append_frame("sinogram", traces[:, elements], recording.records("sinogram")[0])
        saturation = unmix(open_scan(writer.path), signal="hilbert", pixels=256)["sO2"]
        y_mm, x_mm = saturation.axes_mm()
        maps.append(saturation.image[np.hypot(x_mm - 4.5, y_mm[:, None] - 3.5) < 4.5])
    full_array_map, *half_array_maps = maps
    assert np.isfinite(full_array_map).mean() > 0.8
    assert np.isin(full_array_map, (0, 1)).mean() < 0.1
    assert np.ma.corrcoef(np.ma.masked_invalid(half_array_maps))[0, 1] > 0.8


def test_monte_carlo_sections_meet_their_targets(shared):
    command = [sys.executable, "-B", shared / "score/multispectral.py", shared / "data/pat/multispectral"]
    scores = json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[-1])
    assert scores["so2_error"] <= 0.03
    assert scores["deep_so2_error"] <= 0.035
    assert scores["coverage"] >= 0.9
    assert scores["agent_match"] >= 0.95
    assert scores["agent_leak"] <= 0.15
