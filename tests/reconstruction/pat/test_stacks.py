import nibabel
import numpy as np
import pytest
import tifffile

import tomoscope
from tomoscope import InputError, open_scan, reconstruct
from tomoscope.reconstruction.pat.stacks import PlaneGrid
from tomoscope.workflows.live import Listener
from tomoscope.workflows.reconstruct import load_result, unmix_and_store

OPTIONS = {"method": "ubp", "pixels": 96, "field_mm": 12.8, "sound_speed_m_s": 1500}


@pytest.fixture
def acquire_spheres(mouse_benchmark, tmp_path):
    def acquire_scan(name="scan.zarr", **arguments):
        profile = mouse_benchmark.build_profile(32, phantom="spheres", spheres_mm=[mouse_benchmark.SPHERE_MM])
        defaults = {"wavelengths_nm": [800], "repeats": 1, "method": "none"}
        tomoscope.acquire(profile, tmp_path / name, **defaults | arguments)
        return open_scan(tmp_path / name)

    return acquire_scan


def read_positions(scan):
    return [(record.point, record.height_mm, record.repeat) for record in scan.records("sinogram")]


def test_interrupted_stack_is_resumed_unmixed_and_exported_at_true_position(acquire_spheres, mouse_benchmark, tmp_path):
    def interrupt_within_slice(frame):
        if (frame.record.height_mm, frame.record.repeat) == (20.5, 0):
            raise KeyboardInterrupt

    path, listener = tmp_path / "scan.zarr", Listener(frame=interrupt_within_slice)
    with pytest.raises(KeyboardInterrupt):
        acquire_spheres(heights_mm=["23:18:0.5"], repeats=2, wavelengths_nm=[700, 850], listener=listener)
    partial_volume = reconstruct(open_scan(path), **OPTIONS)
    assert partial_volume.measured.any(axis=(1, 2)).tolist() == [False] * 5 + [True] * 6

    tomoscope.acquire(output=path, resume=True, method="none")
    assert read_positions(open_scan(path)) == [(0, 23 - step / 2, repeat) for step in range(11) for repeat in (0, 1)]
    images = unmix_and_store(path, **OPTIONS)
    assert images["sO2"].result.image.shape == (11, 96, 96)
    tomoscope.export_scan(path, tmp_path / "total.nii", result=images["HbT"].stored.name)
    position_mm = mouse_benchmark.locate_sphere_mm(tmp_path / "total.nii")
    assert np.linalg.norm(position_mm - mouse_benchmark.SPHERE_MM[:3]) < 0.2


def test_uneven_slices_keep_their_heights_in_volume_and_exports(acquire_spheres, cli, tmp_path):
    scan = acquire_spheres(heights_mm=[21.5, 19, 20], frames=2)
    assert cli("reconstruct", scan.path, "--method", "ubp", "--pixels", 64, "--frame", 1).status == 0
    volume = load_result(scan.path)
    assert (volume.modality, volume.axes, volume.frame) == ("pat", ("z", "y", "x"), 1)
    assert volume.axes_mm()[0].tolist() == [19, 19.5, 20, 20.5, 21, 21.5]
    assert np.flatnonzero(volume.measured.all(axis=(1, 2))).tolist() == [0, 2, 5]
    assert not volume.image[~volume.measured].any()
    assert "not_measured" in [note.code for note in volume.notes]
    tomoscope.export_scan(scan.path, tmp_path / "volume.ome.tif")
    with tifffile.TiffFile(tmp_path / "volume.ome.tif") as file:
        planes = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]["Plane"]
    assert [plane["PositionZ"] for plane in planes] == volume.axes_mm()[0].tolist()

    assert cli("reconstruct", scan.path, "--method", "ubp", "--pixels", 64, "--frame", 1, "--height-mm", 20).status == 0
    np.testing.assert_array_equal(load_result(scan.path).image, volume.image[2])
    tomoscope.export_scan(scan.path, tmp_path / "slice.nii")
    assert nibabel.load(tmp_path / "slice.nii").affine[2, 3] == 20
    with pytest.raises(InputError, match="nearest is at 20 mm"):
        reconstruct(scan, height_mm=20.4)
    with pytest.raises(InputError, match="the scan holds 2"):
        reconstruct(scan, frame=2)
    with pytest.raises(InputError, match="--pixels 3344 or fewer"):
        reconstruct(scan, pixels=4096)


@pytest.mark.parametrize(
    ("heights_mm", "spacing_mm", "plane_count"),
    [([5, 5.31, 5.59, 5.9], 0.3, 4), ([0, 2, 5], 1, 6), ([1, 1.02, 1.04], 0.02, 3), ([-3, 4], 7, 2)],
)
def test_plane_grid_is_coarsest_that_fits_every_height(heights_mm, spacing_mm, plane_count):
    assert PlaneGrid.from_heights(heights_mm) == PlaneGrid(heights_mm[0], spacing_mm, plane_count)


@pytest.mark.parametrize("heights_mm", [[20], [21, 20]])
def test_ipasc_export_keeps_heights_and_repeats(acquire_spheres, tmp_path, heights_mm):
    scan = acquire_spheres(heights_mm=heights_mm, repeats=2, frames=2)
    tomoscope.export_scan(scan.path, tmp_path / "stack.hdf5")
    exported = open_scan(tmp_path / "stack.hdf5")
    assert read_positions(exported) == read_positions(scan)
    actual, expected = (reconstruct(source, frame=1, **OPTIONS) for source in (exported, scan))
    assert actual.origin_mm == expected.origin_mm
    np.testing.assert_allclose(actual.image, expected.image, atol=1e-3 * expected.image.max())


def test_learned_volume_has_classical_volume(acquire_spheres):
    scan = acquire_spheres(heights_mm=[20, 21])
    learned_result = reconstruct(scan, pixels=64)
    expected = reconstruct(scan, learned_result.classical.method, pixels=64)
    assert learned_result.method == "pa-gan"
    np.testing.assert_array_equal(learned_result.classical.image, expected.image)


def test_working_memory_does_not_grow_with_slice_count(acquire_spheres, mouse_benchmark):
    scans = [acquire_spheres(f"{stop}.zarr", heights_mm=[f"20:{stop}:0.5"]) for stop in (22, 40)]
    options = {"method": "ubp", "sound_speed_m_s": 1500, "pixels": 256}
    reconstruct(scans[0], **options)
    # The smaller of two peaks, because one may include a resize of the interpreter's own tables.
    short_stack_mb, long_stack_mb = (
        min(mouse_benchmark.measure_working_memory_mb(scan, **options) for _ in range(2)) for scan in scans
    )
    assert long_stack_mb < short_stack_mb + 0.5
