from tomoscope.core.errors import InputError
from tomoscope.gui.text import format_error


def test_error_code_selects_the_window_hint():
    error = InputError("No QC reference", code="calibration_required", cli_hint="run 'tomoscope calibrate'.")
    assert format_error(error) == "No QC reference: use the Calibrate page."


def test_error_without_a_code_is_shown_verbatim():
    text = "The note says: run 'tomoscope calibrate'."
    assert format_error(InputError(text)) == text
