"""Messages that accompany a result, each with a code that programs test instead of the text."""

from typing import Literal, Self

type NoteCode = Literal[
    "general",
    "calibration_due",  # a calibration is missing, stale or made with another set-up
    "saturated",  # some pixels or samples were clipped
    "poor_fit",  # the result leaves most of the signal unexplained, so it must not enter a group mean
    "setting_corrected",  # the data contradicted a setting, and the value that they support was used
    "data_excluded",  # elements, readings or frames were left out
    "method_substituted",  # the default method was outside its range
    "relative_scale",  # the values are on no absolute scale
    "baseline_subtracted",  # the image is the difference from the animal's baseline scan
    "includes_autofluorescence",  # no baseline was subtracted from an animal's FMT image
    "not_measured",  # part of the sample is outside the measured region
]


class Note(str):
    """A sentence for the user. It is a `str`, with a `code` that identifies its kind."""

    code: NoteCode

    def __new__(cls, text: str, code: NoteCode = "general") -> Self:
        note = super().__new__(cls, text)
        note.code = code
        return note
