"""Warnings about a study's scans: inconsistent settings, and values that are missing or unreliable."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tomoscope.analysis.rois import Roi
from tomoscope.core.parsing.quantities import parse_timepoint_s
from tomoscope.reconstruction import DATA_DESCRIPTIONS
from tomoscope.workflows.study.groups.timeline import get_elapsed_s
from tomoscope.workflows.study.model import Flag, StudyScan
from tomoscope.workflows.summary import build_protocol_rows, flatten_settings, list_warnings

# Options that are expected to differ between scans, or that are compared separately.
_IGNORED_OPTIONS = (
    *("frame", "sample", "sound_speed_m_s", "body_sound_speed_m_s", "device", "weights", "method"),
    *DATA_DESCRIPTIONS,
)
_FLAGGED_NOTE_CODES = ("saturated", "poor_fit", "relative_scale")
_MAX_LISTED_ITEMS = 6
_MAX_UNFLAGGED_SCALE_CHANGE = 0.1
_MIN_UNFLAGGED_MEASURED_FRACTION = 0.9
_MAX_UNFLAGGED_TIMING_FRACTION = 0.25


def collect_flags(members: Sequence[StudyScan], rois: Sequence[Roi]) -> list[Flag]:
    """Return the flags of all scans, sorted by scan name."""
    flags: list[Flag] = []
    for modality in dict.fromkeys(member.scan.header.modality for member in members):
        flags += _flag_inconsistent_settings([member for member in members if member.scan.header.modality == modality])
    has_baselines = any(member.quantification.baseline for member in members)
    for member in members:
        messages = [
            *_list_scan_warnings(member, len(members)),
            *_list_design_warnings(member, has_baselines),
            *_list_roi_warnings(member, rois),
        ]
        flags += [Flag(member.name, message) for message in messages]
    return sorted(flags, key=lambda flag: flag.scan_name)


def _get_calibration_fits(member: StudyScan) -> dict[str, Any]:
    calibration = member.scan.header.calibration
    if calibration and calibration.factory:
        return {"calibration": "factory"}
    return {name: fit for name, fit in calibration or () if fit and name not in ("created", "format")}


def _get_reconstruction_settings(member: StudyScan) -> dict[str, Any]:
    options = {name: value for name, value in member.info.options.items() if name not in _IGNORED_OPTIONS}
    return {"method": member.info.method, **dict(flatten_settings(options))}


_SETTING_GETTERS: dict[str, Callable[[StudyScan], dict[str, Any]]] = {
    "instrument": lambda member: {"name": member.scan.header.instrument if member.scan.header.profile else "imported"},
    "origin": lambda member: {"data": "simulated" if member.scan.header.simulated else "measured"},
    "timing": lambda member: {
        "time zero": "the start" if member.design.logged_injection_s is None else "the injection"
    },
    "protocol": lambda member: dict(build_protocol_rows(member.scan)),
    "calibration": _get_calibration_fits,
    "reconstruction": _get_reconstruction_settings,
    "weights": lambda member: {"SHA-256": (member.info.weights_sha256 or "none")[:12]},
}


def _flag_inconsistent_settings(members: Sequence[StudyScan]) -> Iterator[Flag]:
    """Compare each scan with the most common settings among `members`, one category at a time."""
    for category, get_settings in _SETTING_GETTERS.items():
        settings_by_scan = [get_settings(member) for member in members]
        keys = [repr(settings) for settings in settings_by_scan]
        most_common_key, _ = Counter(keys).most_common(1)[0]
        expected = settings_by_scan[keys.index(most_common_key)]
        for member, settings in zip(members, settings_by_scan, strict=True):
            differences = [
                _describe_difference(name, settings.get(name), expected.get(name))
                for name in settings | expected
                if settings.get(name) != expected.get(name)
            ]
            if differences:
                details = "; ".join(differences[:_MAX_LISTED_ITEMS])
                yield Flag(member.name, f"Differs from the study's most common {category}: {details}.")


def _describe_difference(name: str, actual: Any, expected: Any) -> str:
    if isinstance(actual, str | None) and isinstance(expected, str | None):
        return f"{name} is {actual or 'not set'}, against {expected or 'not set'}"
    return f"{name} is {'missing' if actual is None else 'extra' if expected is None else 'not the same'}"


def _list_scan_warnings(member: StudyScan, scan_count: int) -> list[str]:
    messages = list_warnings(member.scan)
    notes_by_code = {note.code: note for point in reversed(member.points) for note in point.notes}
    messages += [str(notes_by_code[code]) for code in _FLAGGED_NOTE_CODES if code in notes_by_code]
    if "poor_fit" in notes_by_code:
        messages.append("Images that fit their data poorly are excluded from the group means.")
    if member.day is None and not member.design.timepoint:
        messages.append("It has no recording date, so its day is unknown and it is averaged with no other scan.")
    elif member.scan.header.undated and scan_count > 1 and not member.design.timepoint:
        messages.append("It has no recording date. It counts as day 0, because it is its animal's only scan.")
    if abs(member.scale - 1) > _MAX_UNFLAGGED_SCALE_CHANGE:
        messages.append(f"Its values are multiplied by {member.scale:.3g}, to match the study's median pulse energy.")
    return messages


def _list_design_warnings(member: StudyScan, has_baselines: bool) -> list[str]:
    messages = []
    for name in ("animal", "group", "probe", "dose"):
        recorded_value, effective_value = (
            getattr(member.scan.header.sample, name, ""),
            getattr(member.design.sample, name),
        )
        if recorded_value.strip() not in ("", effective_value.strip()):
            messages.append(f"Its newest result's sample sets {name} to {effective_value!r}, not {recorded_value!r}.")
    if has_baselines and not member.sample.is_baseline:
        messages += [str(note) for note in member.points[0].notes if note.code == "includes_autofluorescence"]
    label_s, elapsed_s = parse_timepoint_s(member.design.timepoint), get_elapsed_s(member)
    if label_s and elapsed_s is not None and abs(elapsed_s / label_s - 1) > _MAX_UNFLAGGED_TIMING_FRACTION:
        messages.append(
            f"Its time point is {member.design.timepoint}, but it began {elapsed_s / 3600:.3g} h after injection."
        )
    return messages


def _list_roi_warnings(member: StudyScan, study_rois: Sequence[Roi]) -> list[str]:
    unbounded_names = {roi.name for roi in study_rois if roi.shape == "everything"}
    defined_names = {roi_statistics.roi for roi_statistics in member.points[0].numbers}
    missing_labels = {roi.name: repr(roi.name) for roi in study_rois if roi.name not in defined_names}
    unmeasured_labels, partly_measured_labels = {}, {}
    for point in member.points:
        for roi_statistics in point.numbers:
            if not roi_statistics.is_measured:
                unmeasured_labels[roi_statistics.roi] = repr(roi_statistics.roi)
            elif (
                roi_statistics.measured_fraction < _MIN_UNFLAGGED_MEASURED_FRACTION
                and roi_statistics.roi not in unbounded_names
            ):
                partly_measured_labels[roi_statistics.roi] = (
                    f"{roi_statistics.roi!r} ({roi_statistics.measured_fraction:.0%} has a value)"
                )
    messages = list(member.roi_warnings)
    for labels_by_name, problem in (
        (missing_labels, "These ROIs are not drawn on this animal, or were deleted from this scan"),
        (unmeasured_labels, "These ROIs lie outside the measured region, so they have no value and enter no mean"),
        (partly_measured_labels, "These ROIs extend beyond the measured region, and cover only the part inside it"),
    ):
        if labels := list(labels_by_name.values()):
            overflow_suffix = f" and {len(labels) - _MAX_LISTED_ITEMS} more" if len(labels) > _MAX_LISTED_ITEMS else ""
            messages.append(f"{problem}: {', '.join(labels[:_MAX_LISTED_ITEMS])}{overflow_suffix}.")
    return messages
