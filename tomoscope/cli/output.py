"""Prints results as text or as JSON. It uses plain `print`, so that users' text is never interpreted as markup."""

import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tomoscope.rendering.formatting import align_columns

if TYPE_CHECKING:
    from tomoscope.storage.results import StoredResult

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of text.")]
OverwriteFlag = Annotated[bool, typer.Option("--overwrite", help="Replace the output file if it exists.")]
ResultOption = Annotated[int | None, typer.Option(help="A stored result's number; the newest by default.")]
ImageOption = Annotated[
    str | None, typer.Option(help="A wavelength, a dye, or an unmixed image such as sO2; the result's own by default.")
]
SpectraOption = Annotated[
    list[str] | None, typer.Option("--spectra", help="A built-in spectrum or a CSV file to unmix. Repeat it for each.")
]
BaselineFlag = Annotated[
    bool, typer.Option("--subtract-baseline/--no-subtract-baseline", help="When the animal has a baseline scan.")
]
RoisOption = Annotated[Path | None, typer.Option(help="A YAML file of ROIs, or a scan that stores some.")]


def print_json(fields: Mapping[str, Any]) -> None:
    print(json.dumps(fields, default=str))


def print_table(rows: Sequence[Sequence[str]], indent: str = "") -> None:
    """Print left-aligned columns. The first row is the header."""
    for line in align_columns(rows):
        print(indent + line)


@contextmanager
def show_progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a callback of (completed, total), which draws a progress bar if standard error is a terminal."""
    if not sys.stderr.isatty():
        yield lambda completed, total: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task(label, total=None)
        yield lambda completed, total: progress.update(task, completed=completed, total=total)


def print_output_path(scan_path: Path, output: Path, result: int | None, as_json: bool) -> None:
    """Print the path of an export or a report."""
    from tomoscope.storage.results import find_result, list_result_names

    if as_json:
        method = find_result(scan_path, result).info.method if list_result_names(scan_path) else None
        print_json({"scan": str(scan_path), "method": method, "output": str(output)})
    else:
        print(f"Wrote {output}.")


def serialise_result(scan_path: Path, stored: StoredResult, seconds: float, simulated: bool) -> dict[str, Any]:
    """Return the JSON object that describes a new result."""
    return {
        "scan": str(scan_path),
        "result": stored.name,
        **stored.info.model_dump(mode="json", exclude={"request", "request_digest", "created", "software"}),
        "preview": stored.preview and str(stored.preview),
        "simulated": simulated,
        "seconds": round(seconds, 3),
    }


def serialise_dyes(stored_results: Sequence[StoredResult]) -> dict[str, Any]:
    """Return the JSON key `dyes`, with each dye's targets and notes, or no key for a single result."""
    dyes = {
        stored.info.component: {"result": stored.name}
        | stored.info.model_dump(mode="json", include={"targets", "notes"})
        for stored in stored_results
    }
    return {"dyes": dyes} if len(stored_results) > 1 else {}


def print_dye_results(
    scan_path: Path,
    stored_results: Sequence[StoredResult],
    *,
    seconds: float,
    simulated: bool,
    as_json: bool,
    extra: Mapping[str, Any],
) -> None:
    """Print one result for each dye, or a single result. `seconds` is their total, and JSON is one object."""
    extra = {**extra, **serialise_dyes(stored_results)}
    mean_s = seconds / len(stored_results)
    for stored in stored_results[:1] if as_json else stored_results:
        print_result(scan_path, stored, seconds=mean_s, simulated=simulated, as_json=as_json, extra=extra)


def print_result(
    scan_path: Path,
    stored: StoredResult,
    *,
    seconds: float,
    simulated: bool,
    as_json: bool = False,
    extra: Mapping[str, Any] | None = None,
) -> None:
    """Print a result with the scan's notes. An animal's amounts have its baseline subtracted, as in the window.

    `seconds` is the reconstruction time, and `extra` adds JSON keys.
    """
    from tomoscope.rendering.result_text import compute_measured_fraction, format_coverage, format_result_lines
    from tomoscope.storage.store.reader import StoredScan

    scan, info = StoredScan(scan_path), stored.info
    coverage, extra = "", dict(extra or {})
    if info.modality == "fmt":
        result = stored.load()
        if scan.header.sample and scan.header.sample.animal:  # only a named animal can have a baseline
            from tomoscope.workflows.rois import prepare_result

            result = prepare_result(scan, result)
        info = info.model_copy(update={name: getattr(result, name) for name in ("targets", "organs", "notes")})
        coverage, extra["measured_fraction"] = format_coverage(result), compute_measured_fraction(result)
    notes = tuple(dict.fromkeys((*info.notes, *scan.header.notes)))
    stored = replace(stored, info=info.model_copy(update={"notes": notes}))
    if as_json:
        print_json(serialise_result(scan_path, stored, seconds, simulated) | extra)
        return
    print(f"Reconstructed {'simulated data ' if simulated else ''}with {stored.info.method} in {seconds:.2f} s.")
    for line in filter(None, [coverage, *format_result_lines(stored.info)]):
        print(line)
    print(f"Scan: {scan_path}")
    if stored.preview:
        print(f"Preview: {stored.preview}")
