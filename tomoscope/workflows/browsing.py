"""Open a scan for interactive viewing."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from tomoscope.core.result import Result
from tomoscope.storage.files import find_unused_path
from tomoscope.storage.records import compute_point_times
from tomoscope.storage.results import StoredResult, iterate_newest_results
from tomoscope.storage.store.copying import ProgressCallback
from tomoscope.storage.store.reader import StoredScan, is_stored_scan
from tomoscope.workflows.importing import get_scan_stem, import_scan
from tomoscope.workflows.rois import get_time_zero_s
from tomoscope.workflows.summary import (
    Rows,
    build_calibration_rows,
    build_overview_rows,
    build_protocol_rows,
    build_sample_rows,
    list_warnings,
)
from tomoscope.workflows.viewing.images import DisplayedImage

_MAX_LISTED_RESULTS = 200


@dataclass(frozen=True, eq=False)
class ScanOverview:
    """A scan with the metadata that is available without reading a frame."""

    scan: StoredScan
    results: list[StoredResult]  # newest first
    times_s: dict[int, float]  # of each complete time point, since the injection or else since the start
    is_injected: bool
    warnings: list[str]
    details: Rows


@dataclass(frozen=True, eq=False)
class ResultComparison:
    """A result's residual, and the classical comparison image with its residual."""

    residual: float | None
    comparison: Result | None
    comparison_residual: float | None


def load_scan_overview(path: Path) -> ScanOverview:
    """Read a scan's results, time points, warnings and metadata."""
    scan = StoredScan(path)
    injected_s = get_time_zero_s(scan)
    note_events = (event for event in scan.read_events() if event["kind"] == "note")
    note_rows = [(f"Note at {event['time_s']:.0f} s", event["text"]) for event in note_events]
    return ScanOverview(
        scan,
        list(islice(iterate_newest_results(path), _MAX_LISTED_RESULTS)),
        {point: time_s - (injected_s or 0) for point, time_s in compute_point_times(scan).items()},
        injected_s is not None,
        list_warnings(scan),
        [
            *build_overview_rows(scan),
            *note_rows,
            *build_sample_rows(scan),
            *build_protocol_rows(scan),
            *build_calibration_rows(scan.header.calibration),
        ],
    )


def ensure_stored_scan(
    source: Path, directory: Path, layout: Path | None = None, progress: ProgressCallback | None = None
) -> Path:
    """Return `source` if it is a stored scan. Otherwise import it into `directory`, to hold results and ROIs."""
    if is_stored_scan(source):
        return source
    return import_scan(
        source, find_unused_path(directory, get_scan_stem(source), ".zarr"), layout=layout, progress=progress
    )


def compute_comparison(image: DisplayedImage, *, include_classical: bool) -> ResultComparison:
    """Compute the residual and, if requested, a learned image's classical counterpart, with the same baseline."""
    if not include_classical or (classical := image.source.classical) is None:
        return ResultComparison(image.source.residual, None, None)
    return ResultComparison(image.source.residual, image.quantification.prepare_result(classical), classical.residual)
