"""A result as a Matplotlib figure, with the pixels, outlines and colours that the window displays."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from tomoscope.analysis.rois import Roi
from tomoscope.core.arrays import Array
from tomoscope.core.result import Result
from tomoscope.rendering.colormaps import (
    NOT_MEASURED_RGB,
    OUTLINE_RGB,
    ColormapName,
    get_rgb_table,
    get_series_color,
    select_colormap,
)
from tomoscope.rendering.compositing import choose_plane_size, compose_plane, render_anatomy
from tomoscope.rendering.display import DisplaySettings
from tomoscope.rendering.figures import add_header
from tomoscope.rendering.levels import Levels, compute_display_levels
from tomoscope.rendering.projections import Extent, ImagePlane, compute_default_views, extract_planes
from tomoscope.rendering.result_text import format_baseline_state, format_scale_title
from tomoscope.rendering.roi_outlines import trace_roi_outlines

_OUTLINE_COLOR = f"#{bytes(OUTLINE_RGB).hex()}"
_NOT_MEASURED_COLOR = f"#{bytes(NOT_MEASURED_RGB).hex()}"
_MIN_IMAGE_SIDE_PX = 700
_MAX_LEGEND_ROI_COUNT = 16
_MAX_LEGEND_NAME_LENGTH = 24
_MIN_WIDTH_INCHES = 5.4
_TITLE_CHARACTERS_PER_INCH = 12
_SIMULATED_MARK_LENGTH = 16


@dataclass(frozen=True)
class FigureContent:
    """A figure's input data. It contains only 2D arrays, so a movie can cache one instance for each frame."""

    planes: list[ImagePlane]
    limits_mm: Sequence[Extent]  # the visible part of each plane
    roi_outlines: dict[str, list[Array]]  # by ROI name, one for each plane
    colormap: ColormapName
    levels: Levels
    scale_title: str
    footnote: str
    has_unmeasured_swatch: bool


def build_figure_content(
    result: Result, settings: DisplaySettings, rois: Sequence[Roi] = (), pat_image: Result | None = None
) -> FigureContent:
    """`pat_image` is the anatomy under an unmixed image."""
    planes = extract_planes(result, settings.slices_mm, render_anatomy(result, pat_image) if settings.anatomy else None)
    slices_mm = settings.slices_mm if len(planes) > 1 else None
    return FigureContent(
        planes,
        settings.zoom_mm or compute_default_views(result),
        {roi.name: trace_roi_outlines(result, roi, slices_mm) for roi in rois},
        settings.colormap or select_colormap(result),
        settings.levels or compute_display_levels(result),
        format_scale_title(result),
        format_baseline_state(result),
        any(plane.unmeasured.any() for plane in planes),
    )


def plot_image(content: FigureContent, title: str, simulated: bool = False) -> Figure:
    """Plot the planes side by side at one scale, on axes in millimetres, with a colour bar and a legend of the ROIs."""
    planes = content.planes
    widths_mm = [right - left for left, right, _, _ in content.limits_mm]
    height_mm = max(top - bottom for _, _, bottom, top in content.limits_mm)
    inches_per_mm = (3.0 if len(planes) > 1 else 4.2) / max(*widths_mm, height_mm)
    width_inches = max(sum(widths_mm) * inches_per_mm + 0.65 * len(planes) + 1.1, _MIN_WIDTH_INCHES)
    title_length = int((width_inches - 0.3) * _TITLE_CHARACTERS_PER_INCH)
    header_lines = [_truncate_text(line, title_length) for line in (*title.splitlines(), content.footnote) if line]
    if simulated and header_lines:  # reserves space for the SIMULATED label
        header_lines[0] = _truncate_text(header_lines[0], title_length - _SIMULATED_MARK_LENGTH)
    legend_handles = _create_legend_handles(content)
    column_count = int(width_inches / 1.7)
    text_line_count = len(header_lines) + ceil(len(legend_handles) / column_count)
    # The compressed layout would give the planes of a volume different scales.
    figure = Figure(
        (width_inches, height_mm * inches_per_mm + 1.0 + 0.22 * text_line_count),
        layout="constrained" if len(planes) > 1 else "compressed",
    )
    panels = figure.subplots(1, len(planes), squeeze=False, width_ratios=widths_mm, gridspec_kw={"wspace": 0.04})[0]
    for index, (panel, plane, limits_mm) in enumerate(zip(panels, planes, content.limits_mm, strict=True)):
        rgb = compose_plane(plane, content.levels, content.colormap, choose_plane_size(plane, _MIN_IMAGE_SIDE_PX))
        panel.imshow(rgb, origin="lower", extent=plane.extent_mm)
        if plane.outline_mm is not None:
            panel.plot(*plane.outline_mm.T, color=_OUTLINE_COLOR, linewidth=0.7)
        for roi_index, outlines in enumerate(content.roi_outlines.values()):
            panel.plot(*outlines[index].T, color=get_series_color(roi_index), linewidth=1.2)
        panel.set(xlabel=f"{plane.axes[0]} (mm)", ylabel=f"{plane.axes[1]} (mm)")
        panel.set(xlim=limits_mm[:2], ylim=limits_mm[2:])
        panel.set_title(plane.caption, fontsize=10)
    color_mappable = ScalarMappable(Normalize(*content.levels), ListedColormap(get_rgb_table(content.colormap) / 255))
    figure.colorbar(color_mappable, ax=panels, aspect=25, shrink=0.9 if len(planes) > 1 else 1).set_label(
        content.scale_title, parse_math=False
    )
    if legend_handles:
        legend = figure.legend(
            handles=legend_handles,
            loc="outside lower center",
            ncols=column_count,
            frameon=False,
            fontsize=9,
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
    add_header(figure, "\n".join(header_lines), simulated)
    return figure


def _truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[: max_length - 1]}…"


def _create_legend_handles(content: FigureContent) -> list[Line2D | Patch]:
    handles: list[Line2D | Patch] = []
    for index, name in enumerate(list(content.roi_outlines)[:_MAX_LEGEND_ROI_COUNT]):
        label = _truncate_text(name, _MAX_LEGEND_NAME_LENGTH)
        handles.append(Line2D([], [], color=get_series_color(index), linewidth=2.5, label=label))
    if content.has_unmeasured_swatch:
        handles.append(Patch(color=_NOT_MEASURED_COLOR, label="not measured"))
    return handles
