"""Writes the diagnostic plots of a calibration or of QC as a PNG."""

import math
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from tomoscope.calibration.plots import Plot
from tomoscope.core.errors import InputError
from tomoscope.storage.files import format_error, replace_synced

_SERIES_STYLES: dict[str, dict[str, Any]] = {
    "points": {"marker": "o", "linestyle": ""},
    "line": {"linewidth": 1.3},
    "limit": {"color": "0.4", "linestyle": "--", "linewidth": 1},
}
_VERDICT_STYLES: dict[str, dict[str, Any]] = {"Passed": {"color": "tab:blue"}, "Failed": {"color": "tab:red"}}


def write_plots(path: Path, plots: Sequence[Plot], title: str) -> Path:
    """Write one panel for each plot to `path`, replacing any existing file."""
    # Imported late: matplotlib is slow to import, and the window draws its own plots.
    from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
    from matplotlib.figure import Figure

    from tomoscope.rendering.figures import encode_figure

    column_count = min(len(plots), 2)
    row_count = math.ceil(len(plots) / column_count)
    row_height_inches = 3.6 if row_count == 1 else 2.6
    figure = Figure((max(5 * column_count, 7.5), 0.6 + row_height_inches * row_count), layout="constrained")
    figure.suptitle(title, wrap=True, fontsize="medium", parse_math=False)
    for panel_number, plot in enumerate(plots, 1):
        axes = figure.add_subplot(row_count, column_count, panel_number)
        axes.set(title=plot.title, xlabel=plot.x_label, ylabel=plot.y_label)
        for series in plot.series:
            x: Any = [datetime.fromtimestamp(timestamp) for timestamp in series.x] if plot.has_date_axis else series.x
            style = _SERIES_STYLES[series.style] | _VERDICT_STYLES.get(series.label, {})
            axes.plot(x, series.y, label=series.label, markersize=5 if len(x) < 60 else 2, **style)
        if plot.log_x:
            axes.set_xscale("log")
        if plot.log_y:
            axes.set_yscale("log")
        if plot.has_date_axis:
            axes.xaxis.set_major_formatter(ConciseDateFormatter(AutoDateLocator()))  # type: ignore[no-untyped-call]
        elif len(plot.series) > 1:
            axes.legend(fontsize="small")
        axes.grid(alpha=0.25)
    png = encode_figure(figure, dots_per_inch=100)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_synced(path, png)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {format_error(error)}.") from None
    return path
