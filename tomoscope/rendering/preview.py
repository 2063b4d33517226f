"""A result's preview PNG. It is drawn with Pillow, because importing matplotlib would dominate the run time."""

import io
from functools import cache
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from tomoscope.core.result import Result
from tomoscope.rendering.colormaps import (
    NOT_MEASURED_RGB,
    OUTLINE_RGB,
    ColormapName,
    Rgb,
    get_rgb_table,
    select_colormap,
)
from tomoscope.rendering.compositing import compose_plane, render_anatomy
from tomoscope.rendering.levels import Levels, compute_display_levels
from tomoscope.rendering.projections import ImagePlane, extract_planes
from tomoscope.rendering.result_text import format_baseline_state
from tomoscope.rendering.scale_bars import choose_scale_bar_mm

_MARGIN_PX, _HEADER_HEIGHT_PX, _FOOTER_HEIGHT_PX, _COLORBAR_COLUMN_PX = 14, 52, 40, 104
_BACKGROUND_RGB, _TEXT_RGB, _WARNING_RGB = (24, 26, 30), (225, 228, 232), (255, 190, 70)


def render_preview_png(result: Result, simulated: bool = False, levels: Levels | None = None) -> bytes:
    """Render the result's planes at one scale, with a scale bar, a colour bar and a label if `simulated`."""
    planes = extract_planes(result, anatomy=render_anatomy(result))
    colormap = select_colormap(result)
    low, high = levels or compute_display_levels(result)
    longest_side_mm = max(max(plane.width_mm, plane.height_mm) for plane in planes)
    pixels_per_mm = (512 if len(planes) == 1 else 300) / longest_side_mm
    sizes = [
        (max(1, round(plane.width_mm * pixels_per_mm)), max(1, round(plane.height_mm * pixels_per_mm)))
        for plane in planes
    ]
    height = max(120, *(plane_height for _, plane_height in sizes))
    width = max(360, sum(plane_width + _MARGIN_PX for plane_width, _ in sizes)) + _MARGIN_PX + _COLORBAR_COLUMN_PX
    canvas = Image.new("RGB", (width, _HEADER_HEIGHT_PX + height + _FOOTER_HEIGHT_PX), _BACKGROUND_RGB)
    painter = ImageDraw.Draw(canvas)

    def draw_text(x: float, y: float, text: str, anchor: str = "la", color: Rgb = _TEXT_RGB) -> None:
        painter.text((x, y), text, color, _load_font(), anchor)

    projection_kind = "mean" if planes[0].is_saturation else "maximum"
    draw_text(_MARGIN_PX, 10, result.label + (f", {projection_kind} projections" if len(planes) > 1 else ""))
    if simulated:
        draw_text(width - _MARGIN_PX, 10, "SIMULATED", "ra", _WARNING_RGB)
    left = _MARGIN_PX
    for plane, size in zip(planes, sizes, strict=True):
        canvas.paste(_render_plane(plane, size, (low, high), colormap), (left, _HEADER_HEIGHT_PX))
        draw_text(left, _HEADER_HEIGHT_PX - 5, f"{plane.axes[0]} across, {plane.axes[1]} up", "ld")
        left += size[0] + _MARGIN_PX

    left, bottom = width - _COLORBAR_COLUMN_PX, _HEADER_HEIGHT_PX + height
    colorbar = Image.fromarray(get_rgb_table(colormap)[::-1, None].copy()).resize((14, height))
    canvas.paste(colorbar, (left, _HEADER_HEIGHT_PX))
    draw_text(left + 20, _HEADER_HEIGHT_PX, f"{high:.3g}")
    draw_text(left + 20, _HEADER_HEIGHT_PX + height / 2, result.unit, "lm")
    draw_text(left + 20, bottom, f"{low:.3g}", "ld")

    scale_bar_mm = choose_scale_bar_mm(planes[0].width_mm)
    scale_bar_px = round(scale_bar_mm * pixels_per_mm)
    painter.rectangle((_MARGIN_PX, bottom + 18, _MARGIN_PX + scale_bar_px - 1, bottom + 21), _TEXT_RGB)
    draw_text(_MARGIN_PX + scale_bar_px + 8, bottom + 20, f"{scale_bar_mm:g} mm", "lm")
    draw_text(left - 40, bottom + 20, format_baseline_state(result), "rm")
    if any(plane.unmeasured.any() for plane in planes):
        painter.rectangle((left - 20, bottom + 13, left - 7, bottom + 26), NOT_MEASURED_RGB)
        draw_text(left, bottom + 20, "not measured", "lm")

    buffer = io.BytesIO()
    canvas.save(buffer, "png", compress_level=1)
    return buffer.getvalue()


def _render_plane(plane: ImagePlane, size: tuple[int, int], levels: Levels, colormap: ColormapName) -> Image.Image:
    """Render the plane as an RGB image of `size` (width, height), with the body's outline."""
    image = Image.fromarray(compose_plane(plane, levels, colormap, size))
    for contour_px in plane.compute_contours_px(size):
        ImageDraw.Draw(image).line(contour_px.clip(0, np.subtract(size, 1)).ravel().tolist(), OUTLINE_RGB)
    return image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)


@cache
def _load_font() -> Any:
    return ImageFont.load_default(14)
