"""Figures, movies and the selection of an image, through the command line."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageSequence

from tomoscope.analysis.rois import Roi
from tomoscope.cli.output import print_result
from tomoscope.core.result import OrganAmount, Result, Target
from tomoscope.rendering.colormaps import get_rgb_table
from tomoscope.storage.results import find_result
from tomoscope.workflows.export import export_scan
from tomoscope.workflows.reconstruct import store_result
from tomoscope.workflows.rois import save_rois


def count_pixels(image, rgb, tolerance=0):
    return int((abs(np.asarray(image.convert("RGB"), int) - rgb).max(axis=-1) <= tolerance).sum())


@pytest.mark.parametrize("suffix", ["gif", "webp"])
def test_movie_has_one_colour_scale_for_the_series(cli, pat_scan, small_image_options, suffix):
    cli("reconstruct", scan := pat_scan(strengths=(1, 4, 2)), *small_image_options)
    assert cli("export", scan, "-o", f"a.{suffix}", "--frames-per-second", 4).status == 0
    with Image.open(f"a.{suffix}") as movie:
        frames = [np.asarray(frame.convert("L"), float) for frame in ImageSequence.Iterator(movie)]
        assert movie.info["duration"] == 250
    height, width = frames[0].shape
    centres = [frame[int(0.35 * height) : int(0.7 * height), int(0.3 * width) : int(0.65 * width)] for frame in frames]
    contrasts = [np.percentile(centre, 99.9) - np.median(centre) for centre in centres]
    assert contrasts[2] / contrasts[0] == pytest.approx(2, rel=0.1)
    assert contrasts[1] > 1.4 * contrasts[2]  # its peak is clipped at the upper level


def test_figure_shows_the_requested_slices_colours_and_rois(cli, pat_scan):
    image = np.zeros((8, 10, 10), "f4")
    image[6, 2:8, 2:8] = 2
    store_result(scan := pat_scan(), Result(image, (0, 0, 0), (1, 1, 1), "ubp", "Pa"))
    save_rois(scan, [Roi(name="_spot $x^$", centre_mm=(4, 4, 6), size_mm=(3, 3, 2))])
    options = "--colormap", "turbo", "--levels", 0, 4
    for name, z_mm in (("inside", 6), ("outside", 1)):
        assert cli("export", scan, "-o", f"{name}.png", *options, "--slices-mm", 0, 0, z_mm).status == 0
    with Image.open("inside.png") as inside, Image.open("outside.png") as outside:
        middle_rgb, roi_rgb = get_rgb_table("turbo")[127], (0x4C, 0xC2, 0xD9)
        assert count_pixels(inside, middle_rgb) > 50 * count_pixels(outside, middle_rgb)
        assert count_pixels(inside, roi_rgb) > 2 * count_pixels(outside, roi_rgb)  # the legend remains
    assert "_spot" in export_scan(scan, "a.svg").read_text("utf-8")
    assert "_spot" not in export_scan(scan, "b.svg", draw_rois=False).read_text("utf-8")


def test_invalid_figure_options_are_named(cli, pat_scan, small_image_options):
    cli("reconstruct", scan := pat_scan(), *small_image_options)
    for arguments, message in (
        (("-o", "a.gif"), "two or more time points"),
        (("-o", "a.gif", "--frames-per-second", 0), "frames_per_second"),
        (("-o", "a.png", "--colormap", "jet"), "no colormap 'jet'"),
        (("-o", "a.png", "--levels", 0, "inf"), "finite"),
        (("-o", "a.png", "--slices-mm", 0, 0, "nan"), "slices_mm"),
        (("-o", "a.png", "--image", "sO2"), "no image named 'sO2': choose 800 nm"),
        (("-o", "a.png", "--spectra", "ICG"), "two or more wavelengths"),
    ):
        process = cli("export", scan, *arguments)
        assert process.status == 2
        assert message in process.err
    assert not list(Path().glob("*a.*"))


def test_text_json_report_and_csv_include_amounts_intervals_and_coverage(cli, capsys):
    cli("acquire", "--profile", "sim-fmt", "--projections", 1, "--method", "none", "--output", scan := Path("a.zarr"))
    measured = np.ones((4, 5, 5), bool)
    measured[3] = False
    interval = {"amount_interval_mm2": (0.08, 0.12), "pmol_interval": (80, 120)}
    target = Target(centre_xyz_mm=(1, 1, 1), diameter_mm=2, amount_mm2=0.1, pmol=100, **interval)
    organs = (
        OrganAmount(label=1, name="liver", volume_mm3=9, measured_fraction=0.9, amount_mm2=0.1, pmol=100, **interval),
        OrganAmount(label=2, name="heart", volume_mm3=9, measured_fraction=0.1),
    )
    image = np.ones(measured.shape, "f4")
    store_result(
        scan, Result(image, (0, 0, 0), (1, 1, 1), "l2", "1/mm", targets=(target,), measured=measured, organs=organs)
    )

    print_result(scan, find_result(scan), seconds=1, simulated=True)
    text = " ".join(capsys.readouterr().out.split())
    cli("report", scan, "-o", "a.html")
    for expected in ("100 pmol (80.0 to 120)", "Not measured: 25% of the body; the data cover z from 0 to 2 mm."):
        assert expected in text
        assert expected in Path("a.html").read_text("utf-8")
    assert "liver 100 80.0 to 120 90% heart not measured – 10%" in text
    assert "<td>heart</td><td>not measured</td>" in Path("a.html").read_text("utf-8")

    print_result(scan, find_result(scan), seconds=1, simulated=True, as_json=True)
    fields = json.loads(capsys.readouterr().out)
    assert (fields["measured_fraction"], fields["organs"][0]["pmol_interval"]) == (0.75, [80, 120])
    assert "organ,liver,pmol,100,pmol" in export_scan(scan, "a.csv").read_text("utf-8")


def test_figure_without_a_baseline_notes_autofluorescence(pat_scan):
    store_result(scan := pat_scan(animal="m1"), Result(np.ones((2, 3, 4), "f4"), (0, 0, 0), (1, 1, 1), "l2", "1/mm"))
    assert "Includes autofluorescence" in export_scan(scan, "a.svg").read_text("utf-8")
