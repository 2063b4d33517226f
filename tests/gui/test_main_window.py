"""Connection failures and persistent settings."""

import pytest
import yaml
from PySide6.QtWidgets import QSplitter

from tomoscope.core.paths.bundled import get_bundled_directory
from tomoscope.workflows.export import export_scan
from tomoscope.workflows.live import Session


def test_failed_connection_never_falls_back_to_the_simulator(open_window, tmp_path):
    profile_path = tmp_path / "bench.yaml"
    profile = yaml.safe_load((get_bundled_directory("drivers") / "sim-pat.yaml").read_text())
    del profile["simulation"]
    profile["laser"]["port"] = (tmp_path / "no-such-port").as_posix()
    profile["ring"] |= {"driver": "plugin", "plugin": "no-such-plugin"}
    profile_path.write_text(yaml.safe_dump(profile))
    driver = open_window(profile_path)
    window = driver.window
    driver.wait_until(lambda: "laser:" in driver.readiness_text and window.top_bar.reconnect_button.isVisible())
    assert "laser:" in driver.message_text
    assert "ring:" in driver.message_text
    assert window.rig.session is None
    assert not window.top_bar.simulated_badge.isVisible()
    assert not window.setup_page.start_button.isEnabled()


def test_layout_profile_protocol_and_study_persist(open_window):
    driver = open_window("sim-pat")
    driver.window.resize(1600, 768)
    driver.fill_form(driver.window.setup_page.sample_form.identity_form, {"study": "Uptake, week 2", "animal": "M1"})
    driver.start_scan(frames=2, wavelengths_nm="750")
    driver.wait_for_scan_end()
    splitter = driver.window.findChild(QSplitter, "scan-sidebar")
    splitter.moveSplitter(560, 1)
    saved_sidebar_width, saved_viewer_width = splitter.sizes()
    driver.close_window()
    open_window().close_window()  # a session that never shows the scan page must not reset its splitter

    window = open_window().window
    assert window.rig.profile.name == "sim-pat"
    window.resize(1600, 768)
    window.scan_page.setCurrentIndex(1)
    window.show_page(window.scan_page)
    sidebar_width, viewer_width = window.findChild(QSplitter, "scan-sidebar").sizes()
    assert sidebar_width / viewer_width == pytest.approx(saved_sidebar_width / saved_viewer_width, rel=0.05)
    assert sidebar_width > 0.5 * viewer_width
    sample = window.setup_page.sample_form.parse_sample()
    assert sample.study == "Uptake, week 2"
    assert sample.animal == ""
    protocol = window.setup_page.protocol_form.parse_protocol()
    assert protocol.frames == 2
    assert protocol.wavelengths_nm == (750,)


def test_corrupt_settings_give_defaults_and_every_page_fits_a_small_screen(open_window, home):
    (home / "window.ini").write_text('[General]\nprofile=[1\nsample=7\n[layout]\nwindow="\\"zz\\""\n')
    driver = open_window()
    assert driver.window.rig.profile.name == "sim-fmt"
    for page in driver.window.page_buttons:
        driver.show_page(page)
    driver.wait_until(lambda: driver.window.top_bar.indicators)
    minimum_size = driver.window.minimumSizeHint()
    assert minimum_size.width() <= 1366
    assert minimum_size.height() <= 700


def test_reopened_recording_opens_its_existing_scan(open_window, tmp_path):
    recording_path = tmp_path / "lab.hdf5"
    with Session("sim-pat", realtime=False) as session:
        outcome = session.run(session.profile.protocol.copy_with(projections=8), tmp_path / "source.zarr")
    export_scan(outcome.path, recording_path)
    driver = open_window("sim-pat")
    for _ in range(2):
        driver.drop_file(recording_path)
        driver.wait_until_idle()
    assert [path.name for path in (tmp_path / "scans").iterdir()] == ["lab.zarr"]
    assert driver.window.results_page.is_showing(tmp_path / "scans" / "lab.zarr")
    driver.click_message_action("imported before")
    driver.wait_until_idle()
    assert driver.window.results_page.is_showing(tmp_path / "scans" / "lab-2.zarr")
