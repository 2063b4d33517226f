"""The window under load: a 10 Hz PAT series with live reconstruction, and the latency of an FMT volume.

    python benchmarks/window.py [--frames 3000] [--projections 32]

It draws on the display if there is one (try xvfb-run), and off screen otherwise.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
    os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")

from PySide6.QtCore import QEvent, QEventLoop, QObject, Qt, QTimer

from tomoscope.gui.application import create_application, open_window
from tomoscope.gui.main_window import MainWindow
from tomoscope.storage.store.reader import StoredScan
from tomoscope.storage.store.writer import ScanWriter

PROBE_INTERVAL_MS = 5


def run_until(condition, poll_interval_ms=20):
    loop = QEventLoop()
    timer = QTimer(interval=poll_interval_ms)
    timer.timeout.connect(lambda: condition() and loop.quit())
    timer.start()
    loop.exec()


def read_clocks():
    """Return the wall time and the process's CPU time, in seconds."""
    return time.perf_counter(), time.process_time()


def is_idle(window: MainWindow):
    return not window.services.is_busy


def acquire_scan(window: MainWindow, **protocol_overrides) -> StoredScan:
    """Click Start, and return after the scan and its image are stored."""
    run_until(lambda: is_idle(window))
    setup_page = window.setup_page
    window.show_page(setup_page)
    setup_page.protocol_form.set_protocol(window.rig.profile.protocol.copy_with(**protocol_overrides))
    run_until(setup_page.start_button.isEnabled)
    setup_page.start_button.click()
    run_until(lambda: not window.scan_page.is_running and is_idle(window))
    return StoredScan(window.scan_page.live_scan.path)


def measure_pat_series(window: MainWindow, frame_count, projections):
    page = window.scan_page
    process = psutil.Process()
    probe_times = []
    memory_samples = []
    redraw_times = []

    def sample_event_loop():
        progress = page.live_scan.progress if page.is_running else None
        if progress and progress.done:
            probe_times.append((time.perf_counter(), time.thread_time()))
            if len(probe_times) % 10 == 1:
                memory_samples.append((progress.done, process.memory_info().rss / 1e6))
            if page.add_roi_buttons["Ellipse"].isEnabled() and not page.roi_layer.rois:
                page.add_roi_buttons["Ellipse"].click()

    timer = QTimer(interval=PROBE_INTERVAL_MS, timerType=Qt.TimerType.PreciseTimer)
    timer.timeout.connect(sample_event_loop)
    timer.start()
    page.viewer.redrawn.connect(lambda: redraw_times.append(time.perf_counter()))
    scan = acquire_scan(window, frames=frame_count, projections=projections)
    timer.stop()

    dropped_count = sum(event["pulses"] for event in scan.read_events() if event["kind"] == "dropped")
    records = scan.records("sinogram")
    duration_s = records[-1].time_s - records[0].time_s
    gaps_ms, cpu_times_ms = 1000 * np.diff(probe_times, axis=0).T
    stored_counts, memory_mb = np.transpose(memory_samples)
    quintiles = np.ceil(5 * stored_counts / frame_count)
    median_memory_mb = [np.median(memory_mb[quintiles == quintile]) for quintile in range(1, 6)]
    image_rate = len(redraw_times) / duration_s
    print(f"PAT, {projections or 'all'} elements, {page.viewer.result.method} at {image_rate:.1f} images/s")
    print(
        f"  stored {scan.frame_count} of {frame_count} frames at {(len(records) - 1) / duration_s:.2f} Hz; "
        f"{dropped_count} pulses dropped, {len(scan.verify_checksums())} frames corrupt"
    )
    print(
        f"  event loop gap with a {PROBE_INTERVAL_MS} ms timer: median {np.median(gaps_ms):.1f} ms, "
        f"99th percentile {np.quantile(gaps_ms, 0.99):.1f} ms, maximum {gaps_ms.max():.0f} ms"
    )
    print(
        f"  event loop CPU time: 99th percentile {np.quantile(cpu_times_ms, 0.99):.1f} ms per gap, "
        f"{cpu_times_ms.sum() / gaps_ms.sum():.0%} of a core"
    )
    print(f"  memory in each fifth of the series: {', '.join(f'{value:.0f}' for value in median_memory_mb)} MB")


class FirstPaintRecorder(QObject):
    """Records the clocks when a pane first finishes painting an image."""

    def __init__(self, pane):
        super().__init__()
        self.pane = pane
        self.paint_times = None
        pane.viewport().installEventFilter(self)

    def eventFilter(self, watched, event):
        if event.type() == QEvent.Type.Paint and self.pane.image_item.image is not None:
            QTimer.singleShot(0, self.record_paint)
        return False

    def record_paint(self):
        self.paint_times = self.paint_times or read_clocks()


def measure_fmt_latency(window: MainWindow, scan_count):
    recorder = FirstPaintRecorder(window.scan_page.viewer.main_view.panes[0])
    append_times = []
    original_append = ScanWriter.append_frame

    def append_timed_frame(*arguments):
        append_times.append(read_clocks())
        recorder.paint_times = None
        return original_append(*arguments)

    ScanWriter.append_frame = append_timed_frame
    latencies_s = []
    for _ in range(scan_count):
        acquire_scan(window)
        latencies_s.append(np.subtract(recorder.paint_times, append_times[-1]))
    wall_text = ", ".join(f"{wall_s:.3f}" for wall_s, _ in latencies_s)
    cpu_text = ", ".join(f"{cpu_s:.3f}" for _, cpu_s in latencies_s)
    print(f"FMT, 3 projections, {window.scan_page.viewer.result.method}")
    print(f"  on screen {wall_text} s after the last frame reached the writer, for {cpu_text} s of CPU time")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--frames", type=int, default=300, help="frames in the PAT series; 0 skips it")
    parser.add_argument("--projections", type=int, help="elements to record; default: all, the highest data rate")
    parser.add_argument("--fmt-scans", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        os.environ["TOMOSCOPE_HOME"] = directory
        application = create_application()
        window = open_window("sim-pat" if options.frames else "sim-fmt", Path(directory))
        window.resize(1366, 768)
        print(f"Platform {application.platformName()}, {os.cpu_count()} cores")
        if options.frames:
            measure_pat_series(window, options.frames, options.projections)
            window.top_bar.connect_profile("sim-fmt")
        if options.fmt_scans:
            measure_fmt_latency(window, options.fmt_scans)
        window.close()
        run_until(lambda: not window.isVisible())


if __name__ == "__main__":
    main()
