"""Line and scatter plots."""

from collections.abc import Sequence
from html import escape
from math import ceil

import pyqtgraph as pg
from PySide6.QtCore import Qt
from PySide6.QtWidgets import QGridLayout, QWidget

from tomoscope.calibration.plots import Plot
from tomoscope.gui import theme
from tomoscope.gui.widgets.labels import create_label
from tomoscope.gui.widgets.layouts import clear_layout
from tomoscope.rendering.colormaps import get_series_color

_OUTCOME_COLORS = {"Passed": theme.SUCCESS, "Failed": theme.ERROR}


def create_plot_widget(x_label: str = "", y_label: str = "", *, date_axis: bool = False) -> pg.PlotWidget:
    axis_items = {"bottom": pg.DateAxisItem()} if date_axis else {}
    widget = pg.PlotWidget(background=theme.CARD, enableMenu=False, axisItems=axis_items)
    widget.hideButtons()
    widget.setMouseEnabled(False, False)
    widget.showGrid(y=True, alpha=0.12)
    widget.setMinimumSize(120, 70)
    for side, text in (("bottom", x_label), ("left", y_label)):
        axis = widget.getAxis(side)
        axis.enableAutoSIPrefix(False)
        axis.setPen(theme.BORDER)
        axis.setStyle(maxTickLevel=1)
        axis.setTickDensity(0.7)
        axis.setLabel(escape(text))
        axis.setTextPen(theme.MUTED)
    return widget


def _render_plot(plot: Plot) -> pg.PlotWidget:
    widget = create_plot_widget("" if plot.has_date_axis else plot.x_label, plot.y_label, date_axis=plot.has_date_axis)
    widget.setTitle(escape(plot.title), color=theme.TEXT, size="9pt")
    widget.setLogMode(plot.log_x, plot.log_y)
    data_series = [series for series in plot.series if series.style != "limit" and len(series.x)]
    if len(data_series) > 1 and not plot.has_date_axis:
        widget.addLegend(offset=(8, 2), labelTextSize="8pt", verSpacing=-6, brush=pg.mkBrush(25, 29, 36, 190))
    for index, series in enumerate(data_series):
        color = _OUTCOME_COLORS.get(series.label) or get_series_color(index)
        style: dict[str, object] = {"pen": color}
        if series.style == "points":
            symbol_size = 6 if len(series.x) < 60 else 3
            style = {"pen": None, "symbol": "o", "symbolPen": None, "symbolBrush": color, "symbolSize": symbol_size}
        widget.plot(series.x, series.y, name=escape(series.label), **style)
    for series in plot.series:
        if series.style == "limit":
            widget.plot(series.x, series.y, pen=pg.mkPen(theme.WARNING, style=Qt.PenStyle.DashLine))
    return widget


class PlotGrid(QWidget):
    """Plots in a near-square grid. `placeholder` is shown while there are none."""

    def __init__(self, placeholder: str) -> None:
        super().__init__()
        self._placeholder = placeholder
        self.plot_widgets: list[pg.PlotWidget] = []
        self._grid = QGridLayout(self)
        self._grid.setContentsMargins(0, 0, 0, 0)
        self.set_plots(())

    def set_plots(self, plots: Sequence[Plot]) -> None:
        clear_layout(self._grid)
        self.plot_widgets = [_render_plot(plot) for plot in plots]
        if not plots:
            self._grid.addWidget(create_label(self._placeholder, "muted"), 0, 0, Qt.AlignmentFlag.AlignCenter)
        column_count = ceil(len(plots) ** 0.5)
        for index, widget in enumerate(self.plot_widgets):
            self._grid.addWidget(widget, *divmod(index, column_count))
