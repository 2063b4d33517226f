"""Reconstruct many scans, locally or on a Dask cluster. Finished scans are skipped, and failures are isolated."""

import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import count, islice, product
from pathlib import Path
from typing import Any, Self

from tomoscope import __version__
from tomoscope.core.errors import InputError, ScanError, TomoscopeError
from tomoscope.core.paths.home import expand_user_path
from tomoscope.reconstruction import check_options, serialize_request
from tomoscope.storage.files import format_error
from tomoscope.storage.listing import expand_directories, is_copy_of
from tomoscope.storage.records import compute_point_times
from tomoscope.storage.results import iterate_newest_results
from tomoscope.storage.store.reader import StoredScan, is_stored_scan
from tomoscope.workflows.importing import get_scan_stem
from tomoscope.workflows.reconstruct import (
    StoredReconstruction,
    compute_request_digest,
    is_outdated,
    list_requested_dyes,
    reconstruct_and_store,
)

# One reconstruction already uses every core, and numba's default threading layer is not reentrant.
_RECONSTRUCTION_LOCK = threading.Lock()
_SCHEDULER_TIMEOUT_S = 10


@dataclass(frozen=True)
class BatchOutcome:
    """The outcome for one input: either `done` or `error` is set."""

    source: Path
    done: StoredReconstruction | None = None
    skipped: bool = False
    error: TomoscopeError | None = None


@dataclass(frozen=True)
class _BatchJob:
    source: Path
    destination: Path
    options: Mapping[str, Any]
    all_frames: bool
    force: bool

    def make_paths_absolute(self) -> Self:
        """Return a copy for a worker, which has another working directory."""
        options = dict(self.options)
        for name in ("sample", "weights"):
            if isinstance(options.get(name), str | Path):
                options[name] = Path(options[name]).absolute()
        return replace(self, source=self.source.absolute(), destination=self.destination.absolute(), options=options)


def reconstruct_many(
    sources: Iterable[str | Path],
    output_directory: str | Path | None = None,
    *,
    all_frames: bool = False,
    force: bool = False,
    scheduler: str | None = None,
    **options: Any,
) -> Iterator[BatchOutcome]:
    """Yield each input's outcome, in order. A directory in `sources` is replaced by the scans that it contains.

    Stored scans receive their results, unless `output_directory` is set for copies. Files in other formats become scans
    in `output_directory`, by default the working directory. The Dask workers at `scheduler` must see the same paths.
    """
    source_paths = expand_directories(map(expand_user_path, sources))
    directory = None if output_directory is None else expand_user_path(output_directory)
    if directory is not None and directory.suffix == ".zarr":
        raise InputError(f"{directory} names one scan, but in a batch --output is a directory for the new scans.")
    jobs = []
    reserved_paths = set[Path]()
    for source in source_paths:
        destination = _select_destination(source, directory, reserved_paths)
        reserved_paths.add(destination)
        jobs.append(_BatchJob(source, destination, options, all_frames, force))
    return map(_run_job, jobs) if scheduler is None else _run_on_cluster(jobs, scheduler)


def _select_destination(source: Path, directory: Path | None, reserved_paths: set[Path]) -> Path:
    """Return the scan that an earlier run made from `source`, or else the first unused name."""
    if is_stored_scan(source) and (directory is None or source.resolve().parent == directory.resolve()):
        return source
    stem = get_scan_stem(source)
    names = (f"{stem}.zarr" if number == 1 else f"{stem}-{number}.zarr" for number in count(1))
    candidates = (path for name in names if (path := (directory or Path()) / name) not in reserved_paths)
    return next(path for path in candidates if not os.path.lexists(path) or is_copy_of(path, source))


def _find_finished_result(job: _BatchJob) -> StoredReconstruction | None:
    """Return the stored reconstruction that answers the job's request on the current frames, if there is one.

    It must be the newest, because exports, reports and studies read the newest result.
    """
    if job.force or not is_stored_scan(job.destination):
        return None
    scan = StoredScan(job.destination)
    options = check_options(scan.header.modality, **job.options)
    digests = [
        compute_request_digest(serialize_request(check_options(scan.header.modality, **{**job.options, "dye": dye})))
        for dye in list_requested_dyes(scan, job.options.get("dye"))
    ]
    frames = (list(compute_point_times(scan)) if job.all_frames else []) or [options.frame]
    expected = list(product(digests, frames))
    results = list(islice(iterate_newest_results(job.destination), len(expected)))[::-1]
    if None in digests or [(stored.info.request_digest, stored.info.frame) for stored in results] != expected:
        return None
    if any(stored.info.software != __version__ or is_outdated(scan, stored.info) for stored in results):
        return None
    *other_dyes, stored = results[:: len(frames)]
    return StoredReconstruction(
        job.destination, stored, scan.header.simulated, 0.0, len(frames), other_dyes=tuple(other_dyes)
    )


def _run_job(job: _BatchJob) -> BatchOutcome:
    try:
        if finished := _find_finished_result(job):
            return BatchOutcome(job.source, finished, skipped=True)
        source = job.destination if is_stored_scan(job.destination) else job.source
        with _RECONSTRUCTION_LOCK:
            done = reconstruct_and_store(source, job.destination, all_frames=job.all_frames, **job.options)
        return BatchOutcome(job.source, replace(done, cached_result=None))  # pixels stay out of transfers and memory
    except TomoscopeError as error:
        return BatchOutcome(job.source, error=error)
    except Exception as error:  # no failure of one scan may stop the batch
        return BatchOutcome(job.source, error=_wrap_error(job, error))


def _wrap_error(job: _BatchJob, error: Exception) -> ScanError:
    return ScanError(f"{job.source} could not be reconstructed ({type(error).__name__}: {format_error(error)}).")


def _run_on_cluster(jobs: list[_BatchJob], scheduler: str) -> Iterator[BatchOutcome]:
    try:
        from distributed import Client
    except ImportError:
        raise InputError("--scheduler needs Dask: install it with `pip install 'tomoscope[dask]'`.") from None
    if not re.fullmatch(r"(\w+://)?\S+:\d+", scheduler):
        raise InputError(f"{scheduler!r} is not a Dask scheduler's address, such as tcp://127.0.0.1:8786.")
    try:
        client = Client(scheduler, timeout=_SCHEDULER_TIMEOUT_S, set_as_default=False)
    except OSError, ValueError:
        raise InputError(f"No Dask scheduler answers at {scheduler}.") from None
    with client:
        futures = [client.submit(_run_job, job.make_paths_absolute(), pure=False) for job in jobs]
        for job, future in zip(jobs, futures, strict=True):
            try:
                yield replace(future.result(), source=job.source)
            except Exception as error:  # the worker died, or tomoscope is not installed on it
                yield BatchOutcome(job.source, error=_wrap_error(job, error))
