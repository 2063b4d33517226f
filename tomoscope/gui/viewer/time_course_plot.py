"""ROI statistics over time."""

from collections.abc import Mapping, Sequence
from html import escape

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import Qt
from PySide6.QtWidgets import QWidget

from tomoscope.analysis.rois import RoiStatistics
from tomoscope.core.arrays import Array
from tomoscope.gui import theme
from tomoscope.gui.widgets.controls import ComboBox
from tomoscope.gui.widgets.labels import create_label
from tomoscope.gui.widgets.layouts import create_column, create_row
from tomoscope.gui.widgets.plots import create_plot_widget
from tomoscope.rendering.colormaps import get_series_color
from tomoscope.rendering.formatting import format_unit
from tomoscope.workflows.acquire.monitor import CurvePoint

type Series = Mapping[str, Sequence[tuple[float, CurvePoint | RoiStatistics]]]  # times in seconds, by ROI name

_BASIC_STATISTICS = {"mean": "Mean", "total": "Total", "maximum": "Maximum"}
_OPTIONAL_STATISTICS = {  # listed when a point has a value for them
    "pmol": "pmol",
    "percent_id": "%ID",
    "percent_id_per_g": "%ID/g",
    "target_to_background": "Over background",
    "measured_fraction": "Measured fraction",
}
_MAX_POINTS_WITH_SYMBOLS = 40


class TimeCoursePlot(QWidget):
    """One line for each ROI, with 95% intervals where it has them. A time point without a value is a gap."""

    def __init__(self, *toolbar_widgets: QWidget) -> None:
        super().__init__()
        self.lines: list[pg.PlotDataItem] = []
        self.error_bars: list[pg.ErrorBarItem] = []
        self._series: Series = {}
        self._injection_time_s: float | None = None
        self._preferred_statistics: tuple[str, ...] = ()
        self.plot_widget = create_plot_widget()
        self._injection_line = pg.InfiniteLine(0, pen=pg.mkPen(theme.WARNING, style=Qt.PenStyle.DashLine))
        self.plot_widget.addItem(self._injection_line, ignoreBounds=True)
        self.statistic_selector = ComboBox()
        self.statistic_selector.setAccessibleName("Statistic")
        self.statistic_selector.set_choices(_BASIC_STATISTICS)
        self.statistic_selector.setFixedWidth(130)
        self.statistic_selector.currentIndexChanged.connect(self._select_statistic)
        self._legend_label = create_label()
        self._legend_label.setTextFormat(Qt.TextFormat.RichText)
        self._legend_label.setMinimumWidth(1)
        toolbar = create_row(self.statistic_selector, self._legend_label, expand=self._legend_label)
        self.setLayout(create_column(toolbar, self.plot_widget, *toolbar_widgets, expand=self.plot_widget, spacing=4))
        self._redraw_plot()

    def reset_plot(self, modality: str) -> None:
        """Clear the curves. FMT defaults to an amount, which is independent of a method's spatial resolution."""
        self._preferred_statistics = ("pmol", "total") if modality == "fmt" else ("mean",)
        self.set_series({}, None)

    def set_curves(self, curves: Mapping[str, Sequence[CurvePoint]], injection_time_s: float | None) -> None:
        series = {name: [(point.time_s, point) for point in points] for name, points in curves.items()}
        self.set_series(series, injection_time_s)

    def set_series(self, series: Series, injection_time_s: float | None) -> None:
        self._series = series
        self._injection_time_s = injection_time_s
        points = [point for curve in series.values() for _, point in curve if isinstance(point, RoiStatistics)]
        choices = _BASIC_STATISTICS | {
            name: title
            for name, title in _OPTIONAL_STATISTICS.items()
            if any(getattr(point, name) is not None for point in points)
        }
        selector = self.statistic_selector
        selected_statistic = next((name for name in self._preferred_statistics if name in choices), "mean")
        if (len(choices), selected_statistic) != (selector.count(), selector.currentData()):
            selector.set_choices(choices, selected_statistic)
        self._redraw_plot()

    def get_plotted_values(self) -> dict[str, tuple[Array, Array]]:
        """Return each ROI's times in seconds and values of the selected statistic. A missing value is NaN."""
        statistic = self.statistic_selector.currentData()
        return {
            name: (
                np.array([time_s for time_s, _ in curve], float) - (self._injection_time_s or 0),
                np.array([getattr(point, statistic) for _, point in curve], float),
            )
            for name, curve in self._series.items()
        }

    def _select_statistic(self) -> None:
        self._preferred_statistics = (self.statistic_selector.currentData(), *self._preferred_statistics[-2:])
        self._redraw_plot()

    def _redraw_plot(self) -> None:
        while len(self.lines) < len(self._series):
            color = get_series_color(len(self.lines))
            self.lines.append(self.plot_widget.plot(pen=color, symbolPen=None, symbolBrush=color, symbolSize=5))
            self.error_bars.append(pg.ErrorBarItem(pen=pg.mkPen(f"{color}80")))
            self.plot_widget.addItem(self.error_bars[-1])
        while len(self.lines) > len(self._series):
            self.plot_widget.removeItem(self.lines.pop())
            self.plot_widget.removeItem(self.error_bars.pop())
        for index, (name, (times_s, values)) in enumerate(self.get_plotted_values().items()):
            self._update_line(index, name, times_s, values)

        has_injection = self._injection_time_s is not None
        self._injection_line.setVisible(has_injection)
        time_title = "Seconds since the injection" if has_injection else "Seconds since the scan began"
        for side, title in (("bottom", time_title), ("left", escape(self._format_value_title()))):
            if self.plot_widget.getAxis(side).labelText != title:
                self.plot_widget.setLabel(side, title)
        legend_entries = [
            f'<font color="{get_series_color(index)}">●</font> {escape(name)}'
            for index, name in enumerate(self._series)
        ]
        self._legend_label.setText(" &nbsp; ".join(legend_entries))

    def _format_value_title(self) -> str:
        statistic, title = self.statistic_selector.currentData(), self.statistic_selector.currentText()
        point = next((point for curve in self._series.values() for _, point in curve), None)
        if not isinstance(point, RoiStatistics) or statistic not in _BASIC_STATISTICS:
            return title
        return f"{title} ({format_unit(point.total_unit if statistic == 'total' else point.unit)})"

    def _update_line(self, index: int, name: str, times_s: Array, values: Array) -> None:
        if np.isnan(values).all():  # pyqtgraph cannot compute the bounds of an all-NaN line
            self.lines[index].setData([], [])
        else:
            symbol = "o" if len(values) < _MAX_POINTS_WITH_SYMBOLS else None
            self.lines[index].setData(times_s, values, symbol=symbol, connect="finite")
        interval_field = f"{self.statistic_selector.currentData()}_interval"
        intervals = [getattr(point, interval_field, None) or (np.nan, np.nan) for _, point in self._series[name]]
        lower_bounds, upper_bounds = np.array(intervals, float).reshape(-1, 2).T
        has_interval = np.isfinite(lower_bounds + values)
        self.error_bars[index].setData(
            x=times_s[has_interval],
            y=values[has_interval],
            bottom=(values - lower_bounds)[has_interval],
            top=(upper_bounds - values)[has_interval],
        )
        self.error_bars[index].setVisible(bool(has_interval.any()))
