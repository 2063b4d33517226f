"""Titles and messages that are specific to the window."""

import logging

from tomoscope.core.errors import ErrorCode, TomoscopeError
from tomoscope.core.notes import Note
from tomoscope.core.result import Result
from tomoscope.reconstruction.registry import list_methods

HAEMOGLOBIN_TITLES = {
    "sO2": "Oxygen saturation",
    "HbO2": "Oxyhaemoglobin",
    "Hb": "Deoxyhaemoglobin",
    "HbT": "Total haemoglobin",
}
_ERROR_HINTS: dict[ErrorCode, str] = {
    "calibration_required": "use the Calibrate page.",
}


def format_error(error: BaseException) -> str:
    """Return the message for the operator, with the GUI hint for `error.code` instead of `error.cli_hint`.

    An unexpected exception is also logged with its traceback.
    """
    if not isinstance(error, TomoscopeError):
        logging.getLogger("tomoscope").error("Unexpected failure", exc_info=error)
        return f"An unexpected error occurred ({type(error).__name__}: {error}). Stored frames are safe."
    if error.cli_hint and error.code in _ERROR_HINTS:
        return f"{error.problem}: {_ERROR_HINTS[error.code]}"
    return str(error)


def format_message(text: str) -> str:
    """Append the GUI hint if `text` is a Note with the code "calibration_due"."""
    if isinstance(text, Note) and text.code == "calibration_due":
        return f"{text} Or use the Calibrate page."
    return text


def get_method_title(name: str) -> str:
    """Return the registry's title, or `name` for a stored result whose method is not registered."""
    return next((method.title for method in list_methods() if method.name == name), name)


def format_result_title(result: Result) -> str:
    title = f"{get_method_title(result.method)} ({'learned' if result.weights_sha256 else 'classical'})"
    if result.component is None:
        return title
    return f"{HAEMOGLOBIN_TITLES.get(result.component, result.component)}, from {title}"
