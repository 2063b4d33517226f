"""The calibration, QC and training pages."""

from tomoscope.storage.calibrations import list_calibration_statuses
from tomoscope.training.checkpoint import RunState
from tomoscope.training.comparison import WeightsComparison
from tomoscope.workflows.qc import load_qc_history
from tomoscope.workflows.train import TrainingResult


def test_calibration_is_stored_only_when_saved(open_window):
    driver = open_window("sim-fmt-uncalibrated")
    page = driver.window.calibration_page
    profile = driver.window.rig.profile
    driver.show_page(page)
    driver.click_widget(page.start_button)
    driver.wait_until(page.procedure_panel.confirm_button.isVisible)
    driver.click_widget(driver.window.top_bar.stop_button)
    driver.wait_until(lambda: not page.procedure_panel.is_running)
    assert page.outcome is None

    driver.click_widget(page.start_button)
    driver.click_widget(page.procedure_panel.confirm_button)
    driver.wait_until(lambda: page.outcome)
    assert page.plot_grid.plot_widgets
    assert list_calibration_statuses(profile)[0].state == "missing"
    driver.click_widget(page.save_button)
    driver.wait_until(lambda: page.title_label.text() == "Flat field")
    assert list_calibration_statuses(profile)[0].state == "current"
    assert not driver.is_light_on()


def test_daily_qc_shows_a_verdict_and_trends(open_window):
    driver = open_window("sim-pat")
    page = driver.window.qc_page
    driver.show_page(page)
    driver.click_widget(page.start_button)
    driver.click_widget(page.procedure_panel.confirm_button)
    driver.wait_until(lambda: page.verdict_label.text() == "PASS")
    (run,) = load_qc_history(driver.window.rig.profile)
    assert page.check_table.rowCount() == len(run.checks)
    assert len(page.plot_grid.plot_widgets) == len(run.checks)
    assert not driver.is_light_on()


def test_training_reports_an_invalid_duration(open_window):
    driver = open_window("sim-fmt")
    page = driver.window.training_page
    driver.show_page(page)
    driver.type_text(page.minutes_edit, "soon")
    driver.click_widget(page.start_button)
    driver.wait_until(lambda: "minutes" in driver.message_text and page.start_button.isEnabled())


def test_training_ends_with_the_comparison_to_the_shipped_weights(open_window, monkeypatch, tmp_path):
    comparison = WeightsComparison(False, "The new weights do not beat the shipped ones.", {})
    outcome = TrainingResult(tmp_path / "new.safetensors", tmp_path / "new.md", RunState(3, progress=1), comparison)
    monkeypatch.setattr("tomoscope.workflows.train.train", lambda *arguments, **options: outcome)
    driver = open_window("sim-fmt")
    page = driver.window.training_page
    driver.show_page(page)
    driver.click_widget(page.start_button)
    driver.wait_until_idle()
    assert page.verdict_list.entries == [("warning", comparison.summary)]
