import numpy as np

from tomoscope.core.scan import FrameRecord
from tomoscope.gui.viewer.frame_pane import FramePane
from tomoscope.gui.viewer.histogram import Histogram
from tomoscope.workflows.live import Frame


def test_single_saturated_pixel_is_counted_and_marked(qtbot):
    data = np.full((2048, 2048), 100, np.uint16)
    data[1001, 1501] = 36_000
    frame = Frame("fluorescence", data, FrameRecord(full_scale=36_000))
    pane = FramePane("", lock_aspect=True)
    histogram = Histogram()
    for widget in (pane, histogram):
        qtbot.addWidget(widget)
        widget.set_frame(frame)

    assert histogram.summary == "1 pixel saturated"
    saturation_mask = pane.overlay_item.image
    ((row, column),) = np.argwhere(saturation_mask) * 2048 / len(saturation_mask)
    assert 0 <= 1001 - row < 13
    assert 0 <= 1501 - column < 13
