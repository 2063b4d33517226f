"""The `tomoscope gui` process: startup errors, signals and garbage collection."""

import gc
import os
import signal
import subprocess
import sys
import weakref

import pytest

from tomoscope.gui.application import GarbageCollector
from tomoscope.storage.store.reader import StoredScan

# Starts a long series, and prints the scan's path each time that an image is drawn.
ACQUISITION_SCRIPT = """
import sys
from pathlib import Path
from tomoscope.gui import application

def open_scanning_window(*arguments, open_window=application.open_window):
    window = open_window(*arguments)
    scan_page = window.scan_page
    window.setup_page.protocol_form.phase_rows[0].frames_edit.setText("10000")
    window.rig.status_polled.connect(lambda: scan_page.live_scan or window.setup_page.start_button.click())
    scan_page.viewer.redrawn.connect(lambda: print(scan_page.live_scan.path, flush=True))
    return window

application.open_window = open_scanning_window
application.run_application((), "sim-pat", Path(sys.argv[1]), True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")
def test_missing_display_is_reported(cli, monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM"):
        monkeypatch.delenv(name, raising=False)
    command_result = cli("gui")
    assert command_result.status == 2
    assert command_result.err.count("\n") == 1
    assert "no display" in command_result.err


def test_unusable_display_gives_a_one_line_error():
    command = [sys.executable, "-m", "tomoscope", "gui"]
    command_result = subprocess.run(
        command, env=os.environ | {"QT_QPA_PLATFORM": "no-such"}, capture_output=True, text=True
    )
    assert command_result.returncode == 2
    assert command_result.stderr.count("\n") == 1
    assert "no display" in command_result.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot catch SIGTERM")
def test_sigterm_stops_the_scan_and_closes_the_window(tmp_path):
    command = [sys.executable, "-c", ACQUISITION_SCRIPT, tmp_path]
    environment = os.environ | {"QT_QPA_PLATFORM": "offscreen"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        try:
            scan_path = os.fsdecode(process.stdout.readline().strip())
            process.send_signal(signal.SIGTERM)
            assert process.wait(120) == 0
        finally:
            process.kill()
    assert StoredScan(tmp_path / scan_path).outcome == "stopped"


def test_reconnecting_releases_earlier_sessions(open_window):
    driver = open_window("sim-pat")
    GarbageCollector(driver.window)
    simulator_references = []
    try:
        for _ in range(3):
            driver.window.top_bar.reconnect_button.click()
            driver.wait_until_idle()
            simulator_references.append(weakref.ref(driver.simulator))
        assert simulator_references[0]() is None
    finally:
        gc.unfreeze()
