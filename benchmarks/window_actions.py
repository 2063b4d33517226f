"""Time an operator's actions in the window, on data of typical size and of ten times that size.

    python benchmarks/window_actions.py

Each entry is the time until the action's result is drawn, followed by the longest event loop stall.
"""

import os
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
from PySide6.QtCore import QTimer
from window import is_idle, run_until

from tomoscope.gui.application import create_application, open_window
from tomoscope.gui.main_window import MainWindow
from tomoscope.gui.viewer.result_view import PROJECTION_MODE
from tomoscope.workflows.live import Session
from tomoscope.workflows.reconstruct import reconstruct_and_store
from tomoscope.workflows.study.corrections import edit_scan


def create_scan(profile, path, reconstruction_options, **protocol_overrides):
    with Session(profile, realtime=False) as session:
        session.run(session.profile.protocol.copy_with(**protocol_overrides), path)
    reconstruct_and_store(path, **reconstruction_options)
    return path


def time_action(window: MainWindow, action):
    probe_times = [time.perf_counter()]
    timer = QTimer(interval=1)
    timer.timeout.connect(lambda: probe_times.append(time.perf_counter()))
    timer.start()
    action()
    run_until(lambda: is_idle(window), 1)
    window.repaint()
    probe_times.append(time.perf_counter())
    timer.stop()
    run_until(lambda: is_idle(window), 400)  # a slider's debounced jobs must not count towards the next action
    return f"{probe_times[-1] - probe_times[0]:6.2f} s, {1000 * np.diff(probe_times).max():4.0f} ms"


def time_all_actions(window: MainWindow, directory, scale):
    frame_count = 200 * scale
    series_options = {"method": "ubp", "pixels": round(512 * scale**0.5)}
    volume_path = create_scan("sim-fmt", directory / "fmt.zarr", {}, projections=3 * scale)
    series_path = create_scan("sim-pat", directory / "pat.zarr", series_options, projections=32, frames=frame_count)
    small_path = create_scan("sim-pat", directory / "small.zarr", {"method": "ubp", "pixels": 32}, projections=8)
    for index in range(30 * scale):
        scan_path = shutil.copytree(small_path, directory / "study" / f"{index}.zarr")
        edit_scan(scan_path, animal=f"m{index // 5}", group="ab"[index // 5 % 2], timepoint=f"{index % 5 + 1} h")
    page = window.results_page
    viewer = page.viewer
    add_threshold_roi = page.measurement_tabs.add_roi_buttons["Threshold"].click
    window.services.set_scan_directory(directory / "study")
    actions = {
        "Open a study of 30 scans": lambda: window.show_page(window.study_page),
        "Browse 30 scans": lambda: window.show_page(window.library_page),
        "Search them": lambda: window.library_page.search_edit.setText(f"pat {scale // 10}"),
        "Open an FMT scan of 3 projections, with its classical image": lambda: window.open_path(volume_path),
        "Move the slices": lambda: viewer.move_cursor((3, 0, 7)),
        "Show the maximum projection": viewer.mode_selector.buttons[PROJECTION_MODE].click,
        "Add a threshold ROI to the volume": add_threshold_roi,
        "Reconstruct the volume again": page.reconstruct_button.click,
        "Open a PAT series of 200 frames, at 512 x 512 pixels": lambda: window.open_path(series_path),
        "Go to another time point": lambda: page.time_slider.setValue(frame_count // 2),
        "Change the sound speed": lambda: page.speed_control.slider.setValue(1510),
        "Change the contrast": lambda: viewer.contrast_slider.setValue(20 + scale),
        "Add a threshold ROI to the image": add_threshold_roi,
    }
    return {name: time_action(window, action) for name, action in actions.items()}


def main():
    with tempfile.TemporaryDirectory() as directory:
        os.environ["TOMOSCOPE_HOME"] = directory
        create_application()
        window = open_window("sim-fmt", Path(directory))
        window.resize(1366, 768)
        run_until(lambda: is_idle(window))
        typical_timings = time_all_actions(window, Path(directory, "typical"), scale=1)
        large_timings = time_all_actions(window, Path(directory, "large"), scale=10)
        window.close()
        run_until(lambda: not window.isVisible())
    print(f"{'':60} {'typical size':>17}  {'ten times':>17}")
    for name, timing in typical_timings.items():
        print(f"{name:60} {timing}  {large_timings[name]}")


if __name__ == "__main__":
    main()
