import json
import uuid

import numpy as np
import pytest
import tifffile

from tomoscope import InputError
from tomoscope.storage.importers.layout import SinogramLayout, StackLayout, load_layout
from tomoscope.storage.importers.tiff.stacks import is_tiff_source, open_stacks

CHANNELS = ("excitation", "fluorescence")
# The axes are frames, projections, channels, rows and columns.
IMAGES = np.random.default_rng(1).integers(100, 4000, (4, 3, 2, 6, 7), np.uint16)


def build_layout(projection_count=3, **fields):
    return StackLayout(
        geometry={"pixel_mm": 1, "axis_column": 3, "base_row": 5, "source_height_mm": 3},
        angles_deg=list(range(projection_count)),
        excitation={"exposure_ms": 10},
        fluorescence={"exposure_ms": 200},
        **fields,
    )


def assert_images_equal(scan, expected):
    for index, channel in enumerate(CHANNELS):
        actual = [scan.read(channel, frame) for frame in range(len(scan.records(channel)))]
        np.testing.assert_array_equal(actual, expected[..., index, :, :].reshape(-1, 6, 7))


def write_ome_dataset(directory, name_template):
    """Write IMAGES as one OME dataset. `name_template` is formatted with t, z, c and channel."""
    planes_by_name, references = {}, []
    for t, z, c in np.ndindex(IMAGES.shape[:3]):
        name = name_template.format(t=t, z=z, c=c, channel=CHANNELS[c])
        planes = planes_by_name.setdefault(name, [])
        identifier = f'<UUID FileName="{name}">{uuid.uuid3(uuid.NAMESPACE_URL, name).urn}</UUID>'
        references.append(
            f'<TiffData FirstT="{t}" FirstZ="{z}" FirstC="{c}" IFD="{len(planes)}">{identifier}</TiffData>'
        )
        planes.append(IMAGES[t, z, c])
    pixels = 'DimensionOrder="XYCZT" Type="uint16" SizeT="4" SizeZ="3" SizeC="2" SizeY="6" SizeX="7"'
    for name, planes in planes_by_name.items():
        xml = (
            f'<OME UUID="{uuid.uuid3(uuid.NAMESPACE_URL, name).urn}">'
            f"<Image><Pixels {pixels}>{''.join(references)}</Pixels></Image></OME>"
        )
        tifffile.imwrite(directory / name, planes, photometric="minisblack", description=xml, metadata=None)
    return [directory / name for name in planes_by_name]


@pytest.mark.parametrize("template", ["a_t{t}.ome.tif", "a_c{c}.ome.tif", "a_{z}_{c}_{t}.ome.tif", "{channel}.ome.tif"])
def test_multi_file_ome_dataset_opens_from_any_file_or_its_directory(tmp_path, template):
    paths = write_ome_dataset(tmp_path, template)
    for source in (paths[0], paths[-1], tmp_path):
        assert_images_equal(open_stacks(source, build_layout(channels=CHANNELS)), IMAGES)


def test_ome_dataset_with_a_missing_file_is_refused(tmp_path):
    paths = write_ome_dataset(tmp_path, "a_t{t}.ome.tif")
    paths[2].unlink()
    with pytest.raises(InputError, match="declares 24 images, but only 18"):
        open_stacks(paths[0], build_layout(channels=CHANNELS))


@pytest.mark.parametrize("options", [{}, {"truncate": True}, {"truncate": True, "byteorder": ">"}])
def test_imagej_axes_override_the_layout(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", IMAGES, imagej=True, metadata={"axes": "TZCYX", "finterval": 30}, **options)
    scan = open_stacks(tmp_path / "a.tif", build_layout(channels=CHANNELS, axes=["channels", "projections", "frames"]))
    assert_images_equal(scan, IMAGES)
    assert "axes: [frames, projections, channels] was used" in scan.header.notes[0]
    assert scan.records("excitation")[-1].time_s == 90


def test_truncated_imagej_stack_is_refused(tmp_path):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, IMAGES, imagej=True, truncate=True)
    path.write_bytes(path.read_bytes()[: -IMAGES[0].nbytes])
    with pytest.raises(InputError, match="truncated"):
        open_stacks(path, build_layout(channels=CHANNELS))


def test_projection_count_that_contradicts_the_file_is_refused(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", IMAGES, imagej=True)
    with pytest.raises(InputError, match="T=4, Z=3, C=2, which do not match"):
        open_stacks(tmp_path / "a.tif", build_layout(12, channels=CHANNELS))


def test_layout_orders_the_axes_that_the_file_merges(tmp_path):
    merged_images = IMAGES.swapaxes(0, 1).reshape(12, 2, 6, 7)
    tifffile.imwrite(tmp_path / "a.tif", merged_images, imagej=True, metadata={"axes": "TCYX"})
    layout = build_layout(channels=CHANNELS, axes=["projections", "frames", "channels"])
    assert_images_equal(open_stacks(tmp_path / "a.tif", layout), IMAGES)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.ome.tif", {"metadata": {"axes": "TZCYX", "Channel": {"Name": ["Emission 820", "Ex 740"]}}}),
        ("a.tif", {"imagej": True, "metadata": {"Labels": ["Fluorescence", "Brightfield"] * 12}}),
    ],
)
@pytest.mark.parametrize("layout_channels", [(), CHANNELS])
def test_channel_names_override_the_layout(tmp_path, name, options, layout_channels):
    tifffile.imwrite(tmp_path / name, IMAGES[:, :, ::-1], **options)
    scan = open_stacks(tmp_path / name, build_layout(channels=layout_channels))
    assert_images_equal(scan, IMAGES)
    assert bool(scan.header.notes) == bool(layout_channels)


def test_ome_exposures_override_the_layout(tmp_path):
    planes = {"ExposureTime": [0.01, 0.2, 0.01, 0.4, 0.01, 0.2]}
    tifffile.imwrite(tmp_path / "a.ome.tif", IMAGES[0], metadata={"axes": "ZCYX", "Plane": planes})
    scan = open_stacks(tmp_path / "a.ome.tif", build_layout(channels=CHANNELS, dark_counts=90))
    assert [record.exposure_ms for record in scan.records("fluorescence")] == [200, 400, 200]
    assert [record.exposure_ms for record in scan.records("fluorescence_dark")] == [200, 400]
    assert "400 ms" in scan.header.notes[0]


def test_imagej_value_calibration_is_applied(tmp_path):
    calibration = {"cf": 0, "c0": -32768.0, "c1": 1.0}
    tifffile.imwrite(tmp_path / "a.tif", IMAGES + 32768, imagej=True, metadata=calibration)
    assert_images_equal(open_stacks(tmp_path / "a.tif", build_layout(channels=CHANNELS)), IMAGES)


@pytest.mark.parametrize(
    "template", ["{channel}/{z}.tif", "{channel}_{z}.tiff", "m7 {z} {channel}.tif", "c{c}_z{z}.tif"]
)
def test_one_file_per_plane_opens_in_numerical_order(tmp_path, template):
    images = IMAGES.reshape(12, 2, 6, 7)
    for z, c in np.ndindex(12, 2):
        path = tmp_path / template.format(z=z, c=c, channel=CHANNELS[c])
        path.parent.mkdir(exist_ok=True)
        tifffile.imwrite(path, images[z, c])
    assert is_tiff_source(tmp_path)
    assert_images_equal(open_stacks(tmp_path, build_layout(12, channels=CHANNELS)), images)


def test_pages_appended_one_at_a_time_form_one_stack(tmp_path):
    for image in IMAGES[0].reshape(-1, 6, 7):
        tifffile.imwrite(tmp_path / "a.tif", image, append=True)
    scan = open_stacks(tmp_path / "a.tif", build_layout(channels=CHANNELS, axes="projections channels"))
    assert_images_equal(scan, IMAGES[0])
    assert scan.header.undated


@pytest.mark.parametrize("radius", [0.04, 40_000])
def test_element_positions_in_another_unit_are_refused(radius):
    geometry = {"positions_mm": [(radius, 0, 0), (-radius, 0, 0)], "sampling_rate_mhz": 40}
    with pytest.raises(InputError, match="unit is millimetres"):
        SinogramLayout(geometry=geometry)


def test_heights_and_dyes_are_reordered_and_inherit_profile_settings(tmp_path):
    stack = IMAGES.reshape(2, 3, 2, 2, 6, 7)  # dyes, projections, heights, channels
    tifffile.imwrite(tmp_path / "stack.tif", stack.reshape(-1, 6, 7), photometric="minisblack", metadata=None)
    fields = build_layout(heights_mm=[5, 9], channels=CHANNELS, dark_counts=100).model_dump(exclude_unset=True)
    fields["dyes"] = {"ICG": {}, "Cy5.5": {"fluorescence": {"exposure_ms": 50}}}
    fields["axes"] = "dyes projections heights channels"
    (tmp_path / "layout.yaml").write_text(json.dumps(fields))
    scan = open_stacks(tmp_path / "stack.tif", load_layout("fmt", tmp_path / "layout.yaml", "sim-dyes"))
    assert_images_equal(scan, stack.transpose(2, 1, 0, 3, 4, 5))
    assert [(record.height_mm, record.dye, record.exposure_ms) for record in scan.records("fluorescence")[5:7]] == [
        (5, "Cy5.5", 50),
        (9, "ICG", 200),
    ]
    assert {record.transmission for record in scan.records("fluorescence")} == {0.9}
    assert [record.exposure_ms for record in scan.records("fluorescence_dark")] == [200, 50]


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"axes": "heights"}, "needs a list of heights_mm"), ({"dyes": ["a"], "crosstalk": {"a": {"b": 0.1}}}, "names b")],
)
def test_inconsistent_heights_or_dyes_are_refused(fields, message):
    with pytest.raises(InputError, match=message):
        build_layout(**fields)
