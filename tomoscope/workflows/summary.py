"""Summaries of a scan that do not read its frames, for `info`, the window, reports and studies."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

from tomoscope.core.channels import EXCITATION, FLUORESCENCE
from tomoscope.core.instrument.calibration import Calibration, Fit
from tomoscope.core.instrument.geometry import ArrayGeometry
from tomoscope.core.sample import DESIGN_FIELDS
from tomoscope.core.scan import Scan
from tomoscope.rendering.formatting import format_timestamp
from tomoscope.storage.records import compute_point_times
from tomoscope.storage.results import iterate_newest_results, list_result_names
from tomoscope.storage.store.edits import EditLog
from tomoscope.storage.store.reader import StoredScan

type Rows = list[tuple[str, str]]  # a label and its value

MODALITY_TITLES = {"fmt": "Fluorescence tomography (FMT)", "pat": "Photoacoustic tomography (PAT)"}
_OUTCOME_MESSAGES = {
    "stopped": "The scan was stopped",
    "failed": "The scan failed",
    "interrupted": "The scan was interrupted",
    "truncated": "The scan has lost frames since it was closed, perhaps in an incomplete copy",
    "writing": "The scan is still being written",
}
_TIMING_MESSAGES = {"dropped": "The hardware dropped pulses at time points", "late": "These time points began late:"}
_MAX_LISTED_ITEMS = 20


def get_outcome(scan: Scan) -> str:
    return scan.outcome if isinstance(scan, StoredScan) else "complete"


def list_events(scan: Scan) -> list[dict[str, Any]]:
    return scan.read_events() if isinstance(scan, StoredScan) else []


def list_warnings(scan: Scan) -> list[str]:
    """Return the warnings that affect the validity of the measurements of `scan`."""
    events, outcome = list_events(scan), get_outcome(scan)
    messages = []
    if outcome != "complete":
        message = _OUTCOME_MESSAGES.get(outcome, f"The scan ended as {outcome}")
        cause = events[-1].get("error") if events and outcome == "failed" else None
        messages.append(f"{message}: {str(cause).rstrip('.')}." if cause else f"{message}.")
    if missing_frames := _describe_missing_frames(scan):
        messages.append(f"{missing_frames} (counted from 0).")
    for kind, message in _TIMING_MESSAGES.items():
        if points := sorted({event["point"] for event in events if event["kind"] == kind and "point" in event}):
            messages.append(f"{message} {_format_ranges(points)}.")
    if isinstance(scan, StoredScan):
        if reason := scan.edit_log.exclusion_reason:
            messages.append(f"The scan is excluded from its study: {reason}")
        if scan.edit_log.damaged_indices:
            messages.append("A correction in the scan's edit log is damaged and was ignored: check the sample.")
    if any(event["kind"] == "reopened" for event in events):
        messages.append("The scan was resumed after a break.")
    messages += [str(event["warning"]) for event in events if event.get("warning")]
    return list(dict.fromkeys([*messages, *scan.header.notes]))


def build_overview_rows(scan: Scan) -> Rows:
    header = scan.header
    rows = [
        ("Modality", MODALITY_TITLES[header.modality] + (", simulated" if header.simulated else "")),
        ("Instrument", header.instrument),
        (
            "Imported" if header.undated else "Created",
            format_timestamp(header.created) if isinstance(scan, StoredScan) else "",
        ),
        ("State", get_outcome(scan)),
        ("Frames", f"{scan.frame_count}" + (f" of {header.planned_frame_count}" if header.planned_frame_count else "")),
        ("Wavelengths", ", ".join(f"{wavelength:g} nm" for wavelength in header.wavelengths_nm)),
    ]
    if isinstance(array := header.geometry, ArrayGeometry):
        speed = f", {array.sound_speed_m_s:g} m/s" if array.sound_speed_m_s else ""
        rows.append(("Array", f"{len(array.positions_mm)} elements, {array.sampling_rate_mhz:g} MHz{speed}"))
    if isinstance(scan, StoredScan):
        rows.append(("Stored by", f"tomoscope {scan.software}, scan format {scan.format_version}"))
    return [(label, value) for label, value in rows if value]


def build_sample_rows(scan: Scan, overrides: Mapping[str, Any] | None = None) -> Rows:
    """`overrides` holds the fields of the sample that a result was computed with. PAT lists only the identity."""
    fields = scan.header.sample.model_dump(mode="json") if scan.header.sample else {}
    edited_names = scan.edit_log.sample_changes if isinstance(scan, StoredScan) else {}
    fields |= {name: value for name, value in (overrides or {}).items() if value != "" and name not in edited_names}
    fields["baseline"] = fields.get("baseline") or None
    if scan.header.modality != "fmt":
        return flatten_settings({name: fields.get(name) for name in DESIGN_FIELDS})
    if fields.get("shape") != "cylinder":
        fields |= {"diameter_mm": None, "height_mm": None}
    return flatten_settings(fields | {"volume": (fields.get("volume") or {}).get("file")})


def build_edit_rows(scan: Scan) -> Rows:
    """Return the time and the description of each correction, oldest first."""
    rows = []
    for edit in scan.edit_log.edits if isinstance(scan, StoredScan) else ():
        changes = [
            f"{name}: {_format_edited_value(edit.previous.get(name))} -> {_format_edited_value(value)}"
            for name, value in edit.changes.items()
        ]
        rows.append((format_timestamp(edit.time), "; ".join(changes) + (f" ({edit.reason})" if edit.reason else "")))
    return rows


def _format_edited_value(value: Any) -> str:
    return "not set" if value in (None, "") else _format_value(value)


def build_protocol_rows(scan: Scan) -> Rows:
    protocol = scan.header.protocol
    return flatten_settings(protocol.model_dump(mode="json", exclude={"modality"})) if protocol else []


def build_calibration_rows(calibration: Calibration | None) -> Rows:
    if calibration is None:
        return []
    if calibration.factory:
        return [("calibration", f"{calibration.instrument}, came with the simulated rig")]
    fits = [(name, fit) for name, fit in calibration if isinstance(fit, Fit)]
    fits += [(f"dye {dye.name}", dye) for dye in calibration.dyes]
    rows = [("calibration", f"{calibration.instrument}, {format_timestamp(calibration.created)}")]
    for name, fit in fits:
        rows.append((name, f"{format_timestamp(fit.created or calibration.created)}, residual {fit.residual:.3g}"))
    return rows


def flatten_settings(fields: Mapping[str, Any], prefix: str = "") -> Rows:
    """Return nested settings as (dotted name, value), omitting the empty ones."""
    rows: Rows = []
    for name, value in fields.items():
        if isinstance(value, Mapping):
            rows += flatten_settings(value, f"{prefix}{name}.")
        elif value not in (None, "", [], ()):
            rows.append((f"{prefix}{name}", _format_value(value)))
    return rows


def summarise_scan(scan: Scan) -> dict[str, Any]:
    """Return the scan's metadata as JSON values. Only the newest results are listed, oldest first."""
    header = scan.header
    edit_log = scan.edit_log if isinstance(scan, StoredScan) else EditLog()
    results = list(islice(iterate_newest_results(scan.path), _MAX_LISTED_ITEMS))[::-1]
    return {
        "scan": str(scan.path),
        "method": results[-1].info.method if results else None,
        **header.model_dump(mode="json", exclude={"profile", "truth", "geometry", "calibration", "notes"}),
        "calibrated": header.calibration is not None,
        "outcome": get_outcome(scan),
        "complete": scan.complete,
        "frame_count": scan.frame_count,
        "planned_frames": header.planned_frame_count,
        "warnings": list_warnings(scan),
        "excluded": edit_log.exclusion_reason,
        "edits": [edit.model_dump(mode="json") for edit in edit_log.edits],
        "result_count": len(list_result_names(scan.path)),
        "results": [
            {
                "result": stored_result.name,
                **stored_result.info.model_dump(mode="json", exclude={"request", "request_digest"}),
            }
            for stored_result in results
        ],
    }


def _describe_missing_frames(scan: Scan) -> str | None:
    protocol, planned_count = scan.header.protocol, scan.header.planned_frame_count
    if protocol is None or planned_count is None or scan.frame_count >= planned_count:
        return None
    message = f"{planned_count - scan.frame_count} of {planned_count} frames are missing"
    if protocol.modality == "fmt" and protocol.frames == 1:
        excitation, fluorescence = (
            {record.projection for record in scan.records(channel)} for channel in (EXCITATION, FLUORESCENCE)
        )
        missing_projections = sorted(set(range(protocol.projections)) - (excitation & fluorescence))
        return f"{message}, at projections {_format_ranges(missing_projections)}"
    complete_points = compute_point_times(scan)
    missing_points = (point for point in range(protocol.frames) if point not in complete_points)
    return f"{message}, at time points {_format_ranges(missing_points)}"


def _format_value(value: Any) -> str:
    match value:
        case Mapping():
            return "(" + ", ".join(" ".join(row) for row in flatten_settings(value)) + ")"
        case list() | tuple():
            return ", ".join(map(_format_value, value)) if len(value) <= _MAX_LISTED_ITEMS else f"{len(value)} values"
        case bool():
            return "yes" if value else "no"
        case float():
            return f"{value:.6g}"
        case _:
            return str(value)


def _format_ranges(numbers: Iterable[int]) -> str:
    """Format ascending integers as "2, 5 to 9"."""
    ranges: list[list[int]] = []
    for number in numbers:
        if ranges and ranges[-1][1] == number - 1:
            ranges[-1][1] = number
        else:
            ranges.append([number, number])
    range_texts = [str(first) if first == last else f"{first} to {last}" for first, last in ranges[:_MAX_LISTED_ITEMS]]
    return ", ".join(range_texts) + (" and more" if len(ranges) > _MAX_LISTED_ITEMS else "")
