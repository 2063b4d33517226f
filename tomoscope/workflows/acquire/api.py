"""`tomoscope.acquire`: acquire a scan, reconstruct it, and store the result in it."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from tomoscope.acquisition.rig import Stopped
from tomoscope.acquisition.status import Listener, ScanOutcome
from tomoscope.core.errors import InputError, ScanError, TomoscopeError
from tomoscope.core.instrument.profile import Profile
from tomoscope.core.protocol import Protocol
from tomoscope.core.result import Result
from tomoscope.core.sample import Sample
from tomoscope.reconstruction import check_options
from tomoscope.reconstruction.registry import list_methods
from tomoscope.storage.files import check_path_unused
from tomoscope.storage.results import StoredResult
from tomoscope.storage.store.reader import StoredScan
from tomoscope.workflows.acquire.job import ScanJob
from tomoscope.workflows.acquire.planning import (
    drop_none_values,
    generate_scan_path,
    load_protocol,
    load_resume_profile,
    resolve_profile,
    resolve_scan_plan,
)
from tomoscope.workflows.acquire.signals import handle_stop_signals
from tomoscope.workflows.live import Session


@dataclass(frozen=True)
class Acquisition:
    """A complete scan, and the result of its last time point. With `method="none"` there is no result."""

    scan: StoredScan
    outcome: ScanOutcome
    result: Result | None
    stored_result: StoredResult | None
    acquisition_s: float
    reconstruction_s: float
    stored_results: tuple[StoredResult, ...] = ()  # one for each dye of an FMT scan, starting with `stored_result`

    @property
    def path(self) -> Path:
        return self.scan.path


def acquire(
    profile: Profile | str | Path | None = None,
    output: str | Path | None = None,
    protocol: Protocol | str | Path | None = None,
    sample: Sample | str | Path | None = None,
    *,
    projections: int | None = None,
    frames: int | None = None,
    interval_s: float | None = None,
    wavelengths_nm: Sequence[float] | None = None,
    silhouettes: int | None = None,
    heights_mm: Sequence[float | str] | None = None,
    repeats: int | None = None,
    dyes: Sequence[str] | None = None,
    spectra: Sequence[str | Path] | None = None,
    baseline: bool | None = None,
    timepoint: str | None = None,
    weight_g: float | None = None,
    injected_at: datetime | str | None = None,
    method: str | None = None,
    weights: str | Path | None = None,
    options: Mapping[str, Any] | None = None,
    simulation: Mapping[str, Any] | None = None,
    resume: bool = False,
    realtime: bool = False,
    listener: Listener | None = None,
    on_connect: Callable[[Session], None] | None = None,
) -> Acquisition:
    """Acquire a scan into `output`, reconstruct its last time point, and store the result in the scan.

    Args:
        profile: The rig, as a name, a YAML file or a profile. The default is TOMOSCOPE_PROFILE, or else sim-fmt.
        output: The scan to create or resume. The default is an unused name in the working directory.
        protocol: A protocol, a YAML file or a stored scan; the profile's by default. `projections`, `frames`,
            `interval_s`, `wavelengths_nm`, `silhouettes`, `heights_mm`, `repeats`, `dyes` and `spectra` override its
            fields. A height may be a range, "START:STOP:STEP".
        sample: A sample or a YAML file, whose fields override those of the profile's sample. `baseline`,
            `timepoint`, `weight_g` and `injected_at` override its fields in turn.
        method: The reconstruction method, or "none" to acquire only.
        weights: Trained weights that replace the bundled ones.
        options: Other options of `tomoscope.reconstruct`.
        simulation: Fields that override a simulated profile's `simulation` section, such as `seed`.
        resume: Acquire the frames that the interrupted scan at `output` lacks.
        realtime: Do not skip a simulated rig's waits.
        listener: Callbacks for frames, progress and log entries.
        on_connect: Receives the open session before the scan starts, for `stop`, `pause` and `mark_injected`.

    Raises:
        InputError: An argument is invalid. No light has been switched on.
        ScanError: The scan failed or was stopped, and can be resumed; or it is complete, and reconstruction failed.
    """
    protocol_changes = drop_none_values(
        projections=projections,
        frames=frames,
        interval_s=interval_s,
        wavelengths_nm=wavelengths_nm,
        silhouettes=silhouettes,
        heights_mm=heights_mm,
        repeats=repeats,
        dyes=dyes,
        spectra=spectra and [str(spectrum) for spectrum in spectra],
    )
    sample_changes = drop_none_values(
        baseline=baseline, timepoint=timepoint, weight_g=weight_g, injected_at=injected_at
    )
    plan: tuple[Protocol, Sample] | None = None
    if resume:
        if output is None:
            raise InputError("Name the scan to resume", cli_hint="tomoscope acquire --resume SCAN.zarr.")
        if protocol_changes or sample_changes or simulation or protocol or sample:
            raise InputError("A resumed scan keeps its own protocol and sample, so omit the options that set them.")
        profile = resolve_profile(profile) if profile else load_resume_profile(output)
    else:
        profile = resolve_profile(profile, **(simulation or {}))
        protocol = load_protocol(profile, protocol, **protocol_changes)
        sample = Sample.load(sample) if isinstance(sample, str | Path) else sample or Sample()
        sample = Sample.parse(sample_changes).merge_over(sample)
        output = output or generate_scan_path(".", profile, sample)
        check_path_unused(Path(output))
        plan = resolve_scan_plan(profile, protocol, sample)
    path = Path(output)
    request = dict(options or {}) | drop_none_values(method=method, weights=weights)
    should_reconstruct = request.get("method") != "none"
    if should_reconstruct:
        _validate_request(profile, request)

    started_at = time.perf_counter()
    with closing(ScanJob(path, request if should_reconstruct else None, listener)) as job:
        with (
            Session(profile, realtime=realtime) as session,
            session.reserve_rig("Starting"),
            handle_stop_signals(session.stop),
        ):
            if on_connect:
                on_connect(session)
            with _explain_incomplete_scan(path):
                outcome = job.run_scan(session, *plan) if plan else job.resume_scan(session)
                if not outcome.complete:
                    raise Stopped
        acquired_at = time.perf_counter()
        try:
            stored_result = job.store_final_result()
        except Exception as error:
            cause = error if isinstance(error, TomoscopeError) else f"{error!r}."
            raise ScanError(f"The scan is complete in {path}, but its reconstruction failed: {cause}") from error
    return Acquisition(
        StoredScan(path),
        outcome,
        job.result,
        stored_result,
        acquired_at - started_at,
        job.reconstruction_s,
        job.stored_results,
    )


def _validate_request(profile: Profile, request: Mapping[str, Any]) -> None:
    """Reject invalid reconstruction options and weights before any light is switched on."""
    options = check_options(profile.modality, **request)
    if options.weights:
        from tomoscope.models.weights import read_weights  # without weights, torch is imported during the scan

        default_method = next(method for method in list_methods(profile.modality) if method.is_learned)
        read_weights(options.method or default_method.name, options.weights)


@contextmanager
def _explain_incomplete_scan(path: Path) -> Iterator[None]:
    """Append to a ScanError how many frames `path` holds, and how to resume it."""
    try:
        yield
    except ScanError as error:
        if not path.is_dir():
            raise
        scan = StoredScan(path)
        summary = f"{path} holds {scan.frame_count} of {scan.header.planned_frame_count} frames"
        raise ScanError(
            f"{error}\n{summary}; `tomoscope acquire --resume` with its name takes the rest.",
            code="scan_incomplete" if error.code == "general" else error.code,
        ) from error
