"""`tomoscope reconstruct`"""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tomoscope.cli import options as shared
from tomoscope.cli.output import (
    JsonFlag,
    print_dye_results,
    print_json,
    serialise_dyes,
    serialise_result,
    show_progress_bar,
)

if TYPE_CHECKING:
    from tomoscope.workflows.batch import BatchOutcome

_METHOD_HELP = f"{shared.format_method_help('fmt')} {shared.format_method_help('pat')}"
_OUTPUT_HELP = "A new scan for the frames and the result. With several inputs, a directory for the new scans."


def reconstruct(
    sources: Annotated[
        list[Path], typer.Argument(metavar="SCAN_OR_FILE...", help="Scans, files or their directories.")
    ],
    method: Annotated[str | None, typer.Option(help=_METHOD_HELP)] = None,
    projections: shared.Projections = None,
    frame: shared.Frame = None,
    all_frames: Annotated[bool, typer.Option("--all-frames", help="One result for each time point.")] = False,
    sample: Annotated[Path | None, typer.Option(help="FMT: a sample file, with the shape and optics.")] = None,
    yield_per_mm: Annotated[float | None, typer.Option(help="FMT: the targets' yield, when it is known.")] = None,
    attenuation: Annotated[str | None, typer.Option(help="FMT: the sample's, or 'measured' from the light.")] = None,
    dye: Annotated[str | None, typer.Option(help="FMT: only this dye; every dye of the scan by default.")] = None,
    wavelength_nm: Annotated[float | None, typer.Option(help="PAT: the first by default.")] = None,
    height_mm: shared.Height = None,
    gating: shared.Gating = None,
    sound_speed_m_s: shared.SoundSpeed = None,
    body_sound_speed_m_s: shared.BodySoundSpeed = None,
    field_mm: shared.Field = None,
    pixels: shared.Pixels = None,
    band_mhz: shared.Band = None,
    signal: shared.Signal = None,
    deconvolve: shared.Deconvolve = None,
    smoothing: shared.Smoothing = None,
    weights: shared.Weights = None,
    device: shared.Device = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help=_OUTPUT_HELP)] = None,
    force: Annotated[bool, typer.Option("--force", help="With several inputs, redo the finished ones too.")] = False,
    scheduler: Annotated[str | None, typer.Option(help="A Dask scheduler, whose workers see these paths.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Reconstruct scans, directories of scans, or recordings in other formats.

    A scan stores the result after its earlier ones. A file in another format is never changed: it becomes a new scan.
    """
    from tomoscope.core.paths.home import expand_user_path
    from tomoscope.storage.listing import is_study
    from tomoscope.workflows.batch import reconstruct_many
    from tomoscope.workflows.reconstruct import reconstruct_and_store

    options = {
        "method": method, "projections": projections, "frame": frame, "weights": weights, "device": device,
        "sample": sample, "yield_per_mm": yield_per_mm, "wavelength_nm": wavelength_nm, "signal": signal,
        "sound_speed_m_s": sound_speed_m_s, "field_mm": field_mm, "pixels": pixels, "band_mhz": band_mhz,
        "attenuation": attenuation, "body_sound_speed_m_s": body_sound_speed_m_s, "deconvolve": deconvolve,
        "smoothing": smoothing, "height_mm": height_mm, "gating": gating, "dye": dye,
    }  # fmt: skip
    if len(sources) > 1 or scheduler is not None or is_study(expand_user_path(sources[0])):
        outcomes = reconstruct_many(sources, output, all_frames=all_frames, force=force, scheduler=scheduler, **options)
        raise typer.Exit(_print_batch(outcomes, as_json))
    with show_progress_bar("Reconstructing") as progress:
        reconstruction = reconstruct_and_store(sources[0], output, all_frames=all_frames, progress=progress, **options)
    extra = {"time_points": reconstruction.time_points}
    print_dye_results(
        reconstruction.scan,
        (reconstruction.stored, *reconstruction.other_dyes),
        seconds=reconstruction.seconds,
        simulated=reconstruction.simulated,
        as_json=as_json,
        extra=extra,
    )
    if reconstruction.time_points > 1 and not as_json:
        print(f"That is the first of {reconstruction.time_points} time points; each has its result in the scan.")


def _print_batch(outcomes: Iterable[BatchOutcome], as_json: bool) -> int:
    """Print each outcome as it arrives, and return the exit status."""
    entries = []
    exit_statuses = set()
    for outcome in outcomes:
        entry = {"source": str(outcome.source), "status": "skipped" if outcome.skipped else "done"}
        if reconstruction := outcome.done:
            entry |= serialise_result(
                reconstruction.scan, reconstruction.stored, reconstruction.seconds, reconstruction.simulated
            )
            entry |= serialise_dyes((reconstruction.stored, *reconstruction.other_dyes))
            if not as_json:
                duration = "finished earlier" if outcome.skipped else f"{reconstruction.seconds:.2f} s"
                print(
                    f"{outcome.source}: {reconstruction.stored.info.method}, {duration}, {reconstruction.stored.path}",
                    flush=True,
                )
        elif error := outcome.error:
            entry |= {"status": "failed", "error": str(error)}
            exit_statuses.add(error.exit_status)
            prefix = "" if outcome.source.name in str(error) else f"{outcome.source}: "
            print(f"Error: {prefix}{error}", file=sys.stderr, flush=True)
        entries.append(entry)
    counts = {status: sum(entry["status"] == status for entry in entries) for status in ("done", "skipped", "failed")}
    if as_json:
        first_entry = next((entry for entry in entries if "scan" in entry), {})
        print_json({"scan": first_entry.get("scan"), "method": first_entry.get("method"), **counts, "scans": entries})
    else:
        print(", ".join(f"{count} {status}" for status, count in counts.items()) + ".")
    return min(exit_statuses, default=0)
