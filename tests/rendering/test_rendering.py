import io

import numpy as np
import pytest
from PIL import Image

from tomoscope.core.result import Result
from tomoscope.rendering.colormaps import NOT_MEASURED_RGB, get_rgb_table, select_colormap
from tomoscope.rendering.compositing import compose_plane, render_anatomy
from tomoscope.rendering.display import DisplaySettings
from tomoscope.rendering.figures import encode_figure
from tomoscope.rendering.formatting import format_byte_size, format_duration, format_number
from tomoscope.rendering.image_figures import build_figure_content, plot_image
from tomoscope.rendering.preview import render_preview_png
from tomoscope.rendering.projections import AnatomyLayer, extract_planes
from tomoscope.rendering.result_text import format_residual
from tomoscope.rendering.scale_bars import choose_scale_bar_mm


def create_volume(unit="1/mm", **fields):
    return Result(np.ones((4, 6, 8), "f4"), (0, 0, 0), (1, 1, 1), "l2", unit, **fields)


def plot_result(result):
    return plot_image(build_figure_content(result, DisplaySettings()), "")


def count_unmeasured_pixels(png):
    return (np.asarray(Image.open(io.BytesIO(png)).convert("RGB")) == NOT_MEASURED_RGB).all(-1).sum()


@pytest.mark.parametrize(
    ("value", "expected"),
    [(None, "–"), (0, "0"), (0.5, "0.500"), (12.34, "12.3"), (1234.5, "1,234"), (2e7, "2.00e+07")],
)
def test_format_number_rounds_to_three_significant_figures(value, expected):
    assert format_number(value) == expected


def test_durations_and_sizes_use_the_largest_unit():
    assert format_duration(2.54) == "2.5 s"
    assert format_duration(200) == "3 min 20 s"
    assert format_byte_size(2.5e9) == "2.50 GB"


@pytest.mark.parametrize(("width_mm", "expected_mm"), [(25.6, 5), (40, 10), (1, 0.2)])
def test_scale_bar_spans_at_most_a_quarter_of_the_view(width_mm, expected_mm):
    assert choose_scale_bar_mm(width_mm) == pytest.approx(expected_mm)


def test_photoacoustic_volume_is_not_displayed_as_fluorescence():
    result = create_volume("counts", modality="pat")
    assert select_colormap(result) == "grey"
    assert b"Signal (counts)" in encode_figure(plot_result(result), "svg")


def test_unmeasured_region_has_a_distinct_colour():
    measured = np.ones((4, 6, 8), bool)
    measured[2:] = False
    result = create_volume(measured=measured)
    top_view, side_view, _ = extract_planes(result)
    assert np.isfinite(top_view.pixels).all()
    assert np.isnan(side_view.pixels).all(axis=1).tolist() == [False, False, True, True]
    assert count_unmeasured_pixels(render_preview_png(result)) > 10_000
    assert count_unmeasured_pixels(encode_figure(plot_result(result))) > 10_000
    assert count_unmeasured_pixels(render_preview_png(create_volume())) == 0


def test_signal_is_opaque_and_background_shows_the_ct():
    labels = np.ones((1, 9, 8), int)
    labels[..., 0], labels[..., 1] = 0, 7
    image = np.zeros(labels.shape, "f4")
    image[..., 7] = 1
    result = Result(image, (0, 0, 0), (1, 1, 1), "l2", "1/mm", body=labels > 0, labels=labels)
    plane = extract_planes(result, (0, 0, 0), render_anatomy(result))[0]
    (air_rgb, organ_rgb, muscle_rgb, *_, signal_rgb) = compose_plane(plane, (0, 1), "inferno", (8, 9))[4].tolist()
    assert air_rgb == [0, 0, 0]
    assert 0 < muscle_rgb[0] == muscle_rgb[2] < organ_rgb[0]
    assert signal_rgb == get_rgb_table("inferno")[-1].tolist()


def test_missing_saturation_is_marked_inside_the_body_only():
    image = np.array([[np.nan, np.nan, 0, 1]], "f4")
    body = np.array([[False, True, True, True]])
    result = Result(image, (0, 0), (1, 1), "ubp", "fraction", body=body, quantity="oxygen_saturation")
    (plane,) = extract_planes(result, anatomy=AnatomyLayer(np.full((1, 4), 0.2, "f4")))
    water_rgb, missing_rgb, venous_rgb, arterial_rgb = compose_plane(plane, (0, 1), "blue-red", (4, 1))[0].tolist()
    assert water_rgb == [51, 51, 51]
    assert tuple(missing_rgb) == NOT_MEASURED_RGB
    assert venous_rgb[2] > 150 > venous_rgb[0]
    assert arterial_rgb[0] > 150 > arterial_rgb[2]


def test_saturation_is_projected_as_a_mean_of_the_voxels_with_a_value():
    image = np.array([0.2, np.nan, 0.8], "f4").reshape(3, 1, 1)
    result = Result(image, (0, 0, 0), (1, 1, 1), "ubp", "fraction", quantity="oxygen_saturation")
    assert extract_planes(result)[0].pixels == pytest.approx(0.5)


def test_residual_above_one_is_not_printed_as_a_fraction():
    assert format_residual(0.234).startswith("23.4% of the measured signal")
    assert format_residual(1.381).startswith("the misfit is 1.38 times the measured signal")
