"""A scan's image as a figure, and its series as a movie. Importing this module imports Matplotlib."""

import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL import Image

from tomoscope.analysis.rois import Roi
from tomoscope.core.errors import InputError
from tomoscope.core.result import Result
from tomoscope.core.scan import Scan
from tomoscope.rendering.display import DisplaySettings
from tomoscope.rendering.figures import encode_figure
from tomoscope.rendering.image_figures import FigureContent, build_figure_content, plot_image
from tomoscope.rendering.levels import merge_levels
from tomoscope.rendering.result_text import format_wavelengths
from tomoscope.storage.records import compute_point_times
from tomoscope.storage.store.copying import ProgressCallback
from tomoscope.workflows.importing import get_scan_stem
from tomoscope.workflows.reconstruct import repeat_reconstruction
from tomoscope.workflows.rois import DEFAULT_ROIS, get_time_zero_s, load_quantification
from tomoscope.workflows.viewing.images import DisplayedImage, prepare_image

MAX_MOVIE_FRAME_COUNT = 200
_FRAME_RATE_RANGE = (0.1, 50.0)  # per second; GIF players slow down a delay below 20 ms
_MOVIE_DOTS_PER_INCH = 110


@dataclass(frozen=True)
class ScanFigures:
    """Draws a scan's images as the window shows them: after baseline subtraction, over the anatomy, with the ROIs."""

    scan: Scan
    settings: DisplaySettings
    rois: Sequence[Roi]  # `DEFAULT_ROIS` are not drawn
    subtract_baseline: bool = True

    def encode_image(self, source: Result, file_format: str = "png", dots_per_inch: int = 130) -> bytes:
        image = prepare_image(self.scan, source, subtract_baseline=self.subtract_baseline)
        (title,) = _format_titles(self.scan, source, [source.frame])
        figure = plot_image(self._build_content(image), title, self.scan.header.simulated)
        return encode_figure(figure, file_format, dots_per_inch)

    def write_movie(
        self,
        template: Result,
        path: Path,
        file_format: str,
        frames_per_second: float,
        progress: ProgressCallback | None,
    ) -> None:
        """Write a figure for each time point, with `template`'s options. The default levels span the whole series."""
        min_rate, max_rate = _FRAME_RATE_RANGE
        if not min_rate <= frames_per_second <= max_rate:
            raise InputError(f"frames_per_second must be from {min_rate:g} to {max_rate:g}, not {frames_per_second:g}.")
        points = _select_movie_points(self.scan)
        quantification = load_quantification(self.scan, template, subtract_baseline=self.subtract_baseline)
        contents = []
        for point in points:
            source = template if point == template.frame else repeat_reconstruction(self.scan, template, point)
            contents.append(self._build_content(prepare_image(self.scan, source, quantification=quantification)))
            if progress:
                progress(len(contents), 2 * len(points))

        series_fields: dict[str, Any] = {
            "levels": merge_levels(content.levels for content in contents),
            "has_unmeasured_swatch": any(content.has_unmeasured_swatch for content in contents),
        }
        images = []
        for content, title in zip(contents, _format_titles(self.scan, template, points), strict=True):
            figure = plot_image(replace(content, **series_fields), title, self.scan.header.simulated)
            images.append(Image.open(io.BytesIO(encode_figure(figure, "png", _MOVIE_DOTS_PER_INCH))).convert("RGB"))
            if progress:
                progress(len(points) + len(images), 2 * len(points))
        delay_ms = round(1000 / frames_per_second)
        images[0].save(
            path, file_format, save_all=True, append_images=images[1:], duration=delay_ms, loop=0, quality=92
        )

    def _build_content(self, image: DisplayedImage) -> FigureContent:
        rois = () if tuple(self.rois) == DEFAULT_ROIS else self.rois
        return build_figure_content(image.result, self.settings, rois, image.anatomy)


def _select_movie_points(scan: Scan) -> list[int]:
    """Return all the complete time points, or `MAX_MOVIE_FRAME_COUNT` evenly spaced ones."""
    points = list(compute_point_times(scan))
    if len(points) < 2:
        raise InputError(f"A movie needs two or more time points, and {scan.path} has {len(points)}.")
    frame_count = min(len(points), MAX_MOVIE_FRAME_COUNT)
    return [points[round(index * (len(points) - 1) / (frame_count - 1))] for index in range(frame_count)]


def _format_dye_wavelengths(scan: Scan, result: Result) -> str:
    """Format the excitation and emission wavelengths of the dye of `result`, if the scan's profile has them."""
    dye = ((scan.header.profile or {}).get("dyes") or {}).get(result.component, {})
    wavelengths_nm = {name: dye.get(f"{name}_nm") for name in ("excitation", "emission")}
    return ", ".join(f"{name} {wavelength_nm:g} nm" for name, wavelength_nm in wavelengths_nm.items() if wavelength_nm)


def _format_titles(scan: Scan, result: Result, points: Iterable[int]) -> list[str]:
    """Return a title for each of `points`. Its lines name the animal, the image and, for a series, the time."""
    sample = scan.header.sample
    identity = [sample.animal, sample.group, "baseline" if sample.baseline else sample.timepoint] if sample else []
    subject = ", ".join(filter(None, identity)) if sample and sample.animal else get_scan_stem(scan.path)
    wavelengths = format_wavelengths(result) or _format_dye_wavelengths(scan, result)
    title = f"{subject}\n{', '.join(filter(None, (result.label, wavelengths)))}"
    times_s = compute_point_times(scan)
    if len(times_s) < 2:
        return [title for _ in points]
    time_zero_s = get_time_zero_s(scan)
    origin = "the start" if time_zero_s is None else "injection"
    has_times = len(set(times_s.values())) > 1  # an imported file may have no timestamps
    return [
        f"{title}\n{times_s[point] - (time_zero_s or 0):z.1f} s from {origin}"
        if has_times and point in times_s
        else f"{title}\nTime point {point}"
        for point in points
    ]
