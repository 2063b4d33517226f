import nibabel
import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation

from tomoscope.core.errors import InputError
from tomoscope.core.sample import Sample
from tomoscope.fmt.forward.anatomy import generate_mouse
from tomoscope.fmt.forward.body_factory import build_body
from tomoscope.fmt.geometry.grid import VoxelGrid
from tomoscope.fmt.geometry.shape import Shape

MOUSE = generate_mouse(np.random.default_rng(5))
LIVER_MM = np.array([3.0, -2.0, 18.0])
GRID = VoxelGrid.from_bounds((-19, -19, -2), (19, 19, 42), 0.5)
AFFINE = nibabel.affines.from_matvec(0.5 * np.eye(3), GRID.origin_mm[::-1])
TISSUES = "  tissues:\n    7: {name: liver, mua_per_mm: 0.09, musp_per_mm: 0.7}\n"


@pytest.fixture(scope="module")
def labels():
    """(x, y, z): the mouse is 1, with a sphere of label 7 in it."""
    points = GRID.compute_points().transpose(2, 1, 0, 3)
    body_mask, liver_mask = MOUSE.body.compute_depth_mm(points) > 0, np.linalg.norm(points - LIVER_MM, axis=-1) < 4
    return (body_mask + 6 * liver_mask).astype(np.int16)


def write_sample(directory, values, affine=AFFINE, lines="", unit="mm"):
    image = nibabel.Nifti1Image(values, affine)
    image.header.set_xyzt_units(unit)
    nibabel.save(image, directory / "ct.nii.gz")
    (directory / "sample.yaml").write_text(f"volume:\n  file: ct.nii.gz\n{lines}")
    return Sample.load(directory / "sample.yaml")


def assert_matches_mouse(body, tolerance_mm=0.25):
    expected_shape = MOUSE.body.shape
    points = np.dstack([expected_shape.contours_mm, expected_shape.heights_mm[:, None] + 0 * expected_shape.radii_mm])[
        1:-1
    ].reshape(-1, 3)
    assert np.quantile(body.compute_surface_distance_mm(points), 0.99) < tolerance_mm
    assert body.shape.bottom_mm == pytest.approx(0, abs=0.8)
    assert body.shape.top_mm == pytest.approx(expected_shape.top_mm, abs=0.8)
    probe_points_mm = np.array([LIVER_MM, LIVER_MM * (-1, -1, 1), LIVER_MM - (0, 0, 6)])
    np.testing.assert_allclose(
        body.tissues.sample_coefficients(probe_points_mm).T, [(0.09, 0.7), (0.03, 1), (0.03, 1)], rtol=1e-6
    )


def test_labelled_volume_defines_the_surface_and_the_tissues(tmp_path, labels):
    assert_matches_mouse(build_body(write_sample(tmp_path, labels, lines=TISSUES)))


@pytest.mark.parametrize("kind", ["flipped", "permuted", "microns", "floats", "thick slices"])
def test_body_is_independent_of_axis_order_unit_and_dtype(tmp_path, labels, kind):
    flip = nibabel.affines.from_matvec(np.diag([-1, 1, 1]), (len(labels) - 1, 0, 0))
    values, affine = {
        "flipped": (labels[::-1], AFFINE @ flip),
        "permuted": (labels.transpose(2, 0, 1), AFFINE[:, [2, 0, 1, 3]]),
        "microns": (labels, np.diag([1000, 1000, 1000, 1]) @ AFFINE),
        "floats": (np.where(labels, labels, np.nan).astype(np.float32)[..., None], AFFINE),
        "thick slices": (labels[:, :, ::2], AFFINE @ np.diag([1, 1, 2, 1])),
    }[kind]
    assert_matches_mouse(
        build_body(write_sample(tmp_path, values, affine, TISSUES, "micron" if kind == "microns" else "mm"))
    )


@pytest.mark.parametrize(
    ("up", "axis", "angle"), [("x", "y", 90), ("-x", "y", -90), ("+y", "x", -90), ("-Y", "x", 90), ("-z", "x", 180)]
)
def test_up_turn_and_shift_map_a_volume_to_the_stage(tmp_path, labels, up, axis, angle):
    rotation = Rotation.from_euler(axis, angle, degrees=True) * Rotation.from_euler("z", -40, degrees=True)
    affine = nibabel.affines.from_matvec(rotation.as_matrix(), rotation.apply([-30, 5, 12])) @ AFFINE
    lines = f"  up: {up}\n  turn_deg: 40\n  shift_mm: [30, -5, -12]\n{TISSUES}"
    assert_matches_mouse(build_body(write_sample(tmp_path, labels, affine, lines)))


def test_volume_is_registered_to_the_silhouettes(tmp_path, labels):
    affine = (
        nibabel.affines.from_matvec(Rotation.from_euler("z", 115, degrees=True).as_matrix(), (80, -40, 33)) @ AFFINE
    )
    sample, notes = write_sample(tmp_path, labels, affine, TISSUES), []
    assert sample.uses_silhouettes
    assert_matches_mouse(build_body(sample, MOUSE.assumed_body.shape, notes), 0.3)
    assert "fits the silhouettes" in notes[0]
    with pytest.raises(InputError, match="away from the rotation axis"):
        build_body(sample)
    with pytest.raises(InputError, match="this animal in this pose"):
        build_body(sample, Shape(0.0, 30.0, np.zeros((31, 2)), np.full((31, 120), 6.0)))


def test_surface_ignores_holes_isolated_voxels_and_a_tail(tmp_path, labels):
    noisy_labels = labels.copy()
    noisy_labels[34:42, 34:42, 50:60], noisy_labels[:3, :3, 20:30], noisy_labels[36:40, 36:40, :4] = 0, 1, 1
    assert_matches_mouse(build_body(write_sample(tmp_path, noisy_labels, lines=TISSUES)))


def test_surface_excludes_a_leg(tmp_path, labels):
    labels_with_leg = labels.copy()
    labels_with_leg[38:, 34:42, 16:24] = 1
    legless_body, body = (build_body(write_sample(tmp_path, values)) for values in (labels, labels_with_leg))
    assert abs(body.shape.support_mm - legless_body.shape.support_mm).max() < 1.2


def test_serialised_sample_embeds_its_volume(tmp_path, labels):
    sample = write_sample(tmp_path, labels, lines=TISSUES)
    (tmp_path / "ct.nii.gz").unlink()
    text = sample.model_dump_json()
    assert len(text) < 30_000
    assert Sample.model_validate_json(text) == sample
    assert_matches_mouse(build_body(Sample.model_validate_json(text).copy_with(animal="7")))
    with pytest.raises(InputError, match="damaged"):
        Sample.parse({"volume": sample.volume.model_dump() | {"voxels": dict(sample.volume.voxels) | {"data": "eJw="}}})


def test_volume_without_tissues_is_loaded_as_a_mask(tmp_path, labels, monkeypatch):
    write_sample(tmp_path, labels)
    (tmp_path / "short.yaml").write_text("volume: ct.nii.gz\n")
    monkeypatch.chdir(tmp_path.parent)
    sample = Sample.load(f"{tmp_path.name}/short.yaml")
    assert sample.shape == "volume"
    assert sample.mua_per_mm == 0.03
    assert build_body(sample).tissues is None
    assert Sample(shape="silhouettes").merge_over(sample).volume is None
    assert Sample(diameter_mm=20).merge_over(sample).shape == "cylinder"
    assert Sample(animal="7").merge_over(sample).volume == sample.volume


@pytest.mark.parametrize(
    ("transform", "affine", "lines", "expected_message"),
    [
        (lambda values: 0 * values, AFFINE, "", "only zeros"),
        (lambda values: 1000 * np.sign(values) - 1000, AFFINE, "", "looks like an image"),
        (lambda values: values / 3, AFFINE, "", "looks like an image"),
        (lambda values: 100 * np.sign(values) + 12, AFFINE, "", "looks like an image"),
        (lambda values: values, np.diag([5, 5, 5, 1]), "", "voxel size and unit"),
        (lambda values: np.stack([values, values], -1), AFFINE, "", "one 3D volume"),
        (lambda values: values[:, :, 30], AFFINE, "", "one 3D volume"),
        (lambda values: values, np.diag([50, 50, 50, 1]), "", "voxel size and unit"),
        (lambda values: values, np.diag([5e-4, 5e-4, 5e-4, 1]), "", "voxel size and unit"),
        (lambda values: values, AFFINE, TISSUES.replace("7:", "2:"), "no label 2, but only 1, 7"),
        (lambda values: values, AFFINE, "shape: cylinder\n", "either 'shape: cylinder' or a volume"),
    ],
)
def test_invalid_volume_is_rejected_with_its_cause(tmp_path, labels, transform, affine, lines, expected_message):
    with pytest.raises(InputError, match=expected_message):
        write_sample(tmp_path, transform(labels), affine, lines)


def test_missing_or_corrupt_file_is_rejected(tmp_path, labels):
    write_sample(tmp_path, labels)
    file = tmp_path / "ct.nii.gz"
    for content in (file.read_bytes()[:1500], b"not an image"):
        file.write_bytes(content)
        with pytest.raises(InputError, match="not a valid NIfTI file"):
            Sample.load(tmp_path / "sample.yaml")
    file.unlink()
    with pytest.raises(InputError, match="there is no file"):
        Sample.load(tmp_path / "sample.yaml")
    with pytest.raises(InputError, match="names a NIfTI file"):
        Sample.parse({"shape": "volume"})


@pytest.mark.parametrize("stored_dtype", [np.uint8, np.int8, np.int16, np.int32])
def test_labels_with_a_scale_factor_are_recovered(tmp_path, labels, stored_dtype):
    nibabel.save(nibabel.Nifti1Image(labels.astype(float), AFFINE, dtype=stored_dtype), tmp_path / "scaled.nii")
    assert nibabel.load(tmp_path / "scaled.nii").dataobj.slope != 1
    assert Sample(volume=tmp_path / "scaled.nii").volume.voxels == write_sample(tmp_path, labels).volume.voxels


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float32])
@pytest.mark.parametrize(("noise", "blur_voxels"), [(6, 0), (1, 0), (0, 1.5)])
def test_raw_ct_with_zero_air_is_rejected(tmp_path, labels, dtype, noise, blur_voxels):
    tissue = (labels > 0) * np.random.default_rng(0).normal(120, noise, labels.shape)
    with pytest.raises(InputError, match="raw CT"):
        write_sample(tmp_path, np.rint(gaussian_filter(tissue, blur_voxels)).astype(dtype))


def test_sample_constructor_raises_input_error(tmp_path):
    with pytest.raises(InputError, match=r"volume: there is no file .*absent\.nii"):
        Sample(volume=tmp_path / "absent.nii")
    with pytest.raises(InputError, match=r"^Sample: shape should be .*, not 'cube'\.$"):
        Sample(shape="cube")
