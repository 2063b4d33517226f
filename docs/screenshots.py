"""Regenerate the screenshots in docs/images by operating the window on the simulated rigs.

python docs/screenshots.py [STUDY]

STUDY is a demonstration study to copy; by default one is simulated, which takes about two minutes.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")

from PIL import Image
from PySide6.QtCore import QEventLoop, Qt, QTimer
from PySide6.QtTest import QTest

from tomoscope.core.protocol import Phase
from tomoscope.gui.application import create_application, open_window
from tomoscope.gui.main_window import MainWindow
from tomoscope.gui.study.page import ANALYSIS_VIEW
from tomoscope.workflows.study.corrections import edit_scan
from tomoscope.workflows.study.demonstration import simulate_study
from tomoscope.workflows.study.table import load_study_plan, save_study_plan

IMAGE_DIRECTORY = Path(__file__).resolve().parent / "images"
STUDY_DIRECTORY = Path("demonstration")
NEXT_TIMEPOINT = "72 h"
TIMEOUT_MS = 180_000


def wait_until(condition):
    loop = QEventLoop()
    timer = QTimer(interval=100)
    timer.timeout.connect(lambda: condition() and loop.quit())
    timer.start()
    QTimer.singleShot(TIMEOUT_MS, loop, lambda: loop.exit(1))
    if loop.exec():
        raise TimeoutError(f"The window did not reach the expected state within {TIMEOUT_MS} ms.")


def wait_until_idle(window: MainWindow):
    wait_until(lambda: not window.services.is_busy)


def save_screenshot(window: MainWindow, name, *, true_color=False):
    """Without `true_color`, the PNG file has a palette, which makes it a third of the size."""
    IMAGE_DIRECTORY.mkdir(exist_ok=True)
    path = IMAGE_DIRECTORY / f"{name}.png"
    window.grab().save(str(path))
    with Image.open(path) as image:
        rgb_image = image.convert("RGB")
    palette_image = rgb_image.quantize(method=Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE, kmeans=2)
    (rgb_image if true_color else palette_image).save(path, optimize=True)
    print(f"{path.name}: {path.stat().st_size // 1000} kB", flush=True)


def click_cell(window: MainWindow, row, timepoint):
    page = window.study_page
    index = page.grid.model().index(row, 2 + page.table.timepoints.index(timepoint))
    QTest.mouseClick(page.grid.viewport(), Qt.MouseButton.LeftButton, pos=page.grid.visualRect(index).center())
    wait_until_idle(window)


def prepare_study(source: Path | None):
    """Make a study with one corrected scan, and a last time point that is still missing."""
    if source:
        shutil.copytree(source, STUDY_DIRECTORY)
    else:
        simulate_study(STUDY_DIRECTORY, group_size=3)
    plan = load_study_plan(STUDY_DIRECTORY)
    save_study_plan(STUDY_DIRECTORY, plan.copy_with(timepoints=(*plan.timepoints, NEXT_TIMEPOINT)))
    edit_scan(STUDY_DIRECTORY / "m02-24h.zarr", weight_g=21.4, reason="weighed again")


def capture_study_pages(window: MainWindow):
    page = window.study_page
    window.show_page(page)
    wait_until_idle(window)
    click_cell(window, 1, "24 h")
    save_screenshot(window, "study")

    page.scan_editor.open_button.click()
    wait_until(lambda: window.results_page.viewer.result and not window.services.is_busy)
    save_screenshot(window, "fmt", true_color=True)

    page.show_view(ANALYSIS_VIEW)
    window.show_page(page)
    wait_until(lambda: page.analysis_panel.files)
    save_screenshot(window, "analysis")


def capture_setup_page(window: MainWindow):
    window.setup_page.study_requested.emit()
    wait_until_idle(window)
    click_cell(window, 0, NEXT_TIMEPOINT)
    preview = window.setup_page.preview_panel
    wait_until(preview.preview_button.isEnabled)
    preview.channel_selector.buttons["Back-light"].click()
    preview.preview_button.click()
    start_button = window.setup_page.start_button
    wait_until(lambda: preview.histogram.summary and start_button.isEnabled() and window.rig.status.light_on)
    save_screenshot(window, "setup")


def capture_pat_page(window: MainWindow):
    window.top_bar.connect_profile("sim-pat-mouse")
    wait_until_idle(window)
    setup_page = window.setup_page
    scan_page = window.scan_page
    setup_page.sample_form.identity_form.set_values({"study": "Uptake", "animal": "m11", "probe": "ICG"})
    schedule = Phase(frames=2), Phase(frames=12, interval_s=4, after_injection=True)
    protocol = window.rig.profile.protocol.copy_with(spectra=("HbO2", "Hb", "ICG"), schedule=schedule)
    setup_page.protocol_form.set_protocol(protocol)
    wait_until(setup_page.start_button.isEnabled)
    setup_page.start_button.click()
    wait_until(scan_page.image_selector.isVisible)
    scan_page.image_selector.setCurrentText("ICG")
    wait_until(scan_page.add_roi_buttons["Ellipse"].isEnabled)
    for centre_mm in (scan_page.live_scan.header.truth["tumour"]["centre_xyz_mm"], (0, 0, 0)):
        scan_page.viewer.move_cursor(centre_mm)
        scan_page.add_roi_buttons["Ellipse"].click()
    wait_until(lambda: window.rig.status.awaiting_injection and scan_page.viewer.result.frame == 1)
    scan_page.injection_button.click()
    wait_until(lambda: scan_page.viewer.result.frame >= 9)
    scan_page.viewer.contrast_slider.setValue(32)
    window.services.message_bar.clear_messages()  # a busy computer starts some time points late
    wait_until(lambda: not window.services.message_bar.isVisible())
    save_screenshot(window, "pat")


def main():
    source = Path(sys.argv[1]).resolve() if len(sys.argv) > 1 else None
    with tempfile.TemporaryDirectory() as directory:
        os.environ["TOMOSCOPE_HOME"] = directory
        os.chdir(directory)
        prepare_study(source)
        create_application()
        window = open_window("sim-torso", Path(directory))
        window.services.set_scan_directory(STUDY_DIRECTORY)
        window.resize(1366, 768)
        capture_study_pages(window)
        capture_setup_page(window)
        capture_pat_page(window)
        window.close()
        wait_until(lambda: not window.isVisible())
        os.chdir(IMAGE_DIRECTORY)  # Windows cannot delete the working directory


if __name__ == "__main__":
    main()
