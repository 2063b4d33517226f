"""Reconstruct a scan or a file in another format, store the result, and load or repeat it later."""

import hashlib
import json
import math
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from tomoscope.core.errors import InputError
from tomoscope.core.notes import Note
from tomoscope.core.paths.home import expand_user_path
from tomoscope.core.result import Result
from tomoscope.core.scan import Scan
from tomoscope.reconstruction import (
    DATA_DESCRIPTIONS,
    check_options,
    count_input_frames,
    import_modality_module,
    reconstruct,
    serialize_request,
)
from tomoscope.rendering.preview import render_preview_png
from tomoscope.storage.files import check_path_unused, find_unused_path
from tomoscope.storage.opening import open_scan
from tomoscope.storage.records import compute_point_times
from tomoscope.storage.results import ResultInfo, StoredResult, add_result, find_result
from tomoscope.storage.store import layout
from tomoscope.storage.store.copying import ProgressCallback, copy_scan
from tomoscope.storage.store.reader import StoredScan
from tomoscope.workflows.importing import get_scan_stem, load_sample
from tomoscope.workflows.unmix import derive_unmixing_options, unmix

_SPEED_OPTION = "sound_speed_m_s"
_SPEED_TOLERANCE_M_S = 0.11  # focused speeds are rounded to 0.1 m/s
_PER_CALL_OPTIONS = ("frame", "device")  # these do not change how an image is made


@dataclass(frozen=True)
class StoredReconstruction:
    """A stored reconstruction. For a whole series, `stored` and `result` are those of its first time point."""

    scan: Path
    stored: StoredResult
    simulated: bool
    seconds: float
    time_points: int = 1
    cached_result: Result | None = field(default=None, repr=False, compare=False)
    other_dyes: tuple[StoredResult, ...] = ()  # of the dyes after the first, if no `dye` was requested

    @property
    def result(self) -> Result:
        return self.cached_result or load_result(self.scan, self.stored.name)


def reconstruct_and_store(
    source: str | Path | Scan,
    output: str | Path | None = None,
    *,
    all_frames: bool = False,
    progress: ProgressCallback | None = None,
    **options: Any,
) -> StoredReconstruction:
    """Reconstruct with the options of `tomoscope.reconstruct`, and store the result.

    A stored scan receives the result itself, unless `output` names a copy. A file in another format is never changed:
    its frames and the result go into a new scan, at `output` or under an unused name in the working directory.
    Without `dye`, every dye of an FMT scan gets a result.
    """
    scan = source if isinstance(source, Scan) else open_scan(source)
    output_path = _resolve_output_path(scan, output)
    requested_frame = options.pop("frame", None)
    if all_frames and requested_frame is not None:
        raise InputError("Ask for one frame or for all frames, not both.")
    first_frame, *later_frames = (list(compute_point_times(scan)) if all_frames else []) or [requested_frame]

    start_time = time.perf_counter()
    dyes = list_requested_dyes(scan, options.pop("dye", None))
    results = [reconstruct(scan, frame=first_frame, dye=dye, **options) for dye in dyes]
    elapsed_s = time.perf_counter() - start_time
    destination = _prepare_destination(scan, output_path, options.get("sample"))
    frame_count = 1 + len(later_frames)
    stored_results: list[StoredResult] = []
    for dye_index, result in enumerate(results):
        stored_results.append(stored := store_result(destination, result))
        for done_count, frame in enumerate(later_frames, 2):
            later_result = repeat_reconstruction(scan, result, frame, device=options.get("device"))
            add_result(destination, later_result, request_digest=stored.info.request_digest)
            elapsed_s = time.perf_counter() - start_time
            if progress:
                progress(dye_index * frame_count + done_count, len(results) * frame_count)
    *other_dyes, stored = stored_results
    return StoredReconstruction(
        destination, stored, scan.header.simulated, elapsed_s, frame_count, results[-1], tuple(other_dyes)
    )


def list_requested_dyes(scan: Scan, dye: str | None) -> list[str | None]:
    """Return the values of the option `dye` to reconstruct, in storage order.

    None requests every dye. The first dye is stored last, because the newest result is a scan's default.
    """
    return [*scan.header.dyes[1:], None] if dye is None else [dye]


def unmix_and_store(
    source: str | Path | Scan,
    output: str | Path | None = None,
    wavelengths_nm: Sequence[float] | None = None,
    **options: Any,
) -> dict[str, StoredReconstruction]:
    """Store each image of `tomoscope.unmix`, in the scan that `reconstruct_and_store` would use."""
    scan = source if isinstance(source, Scan) else open_scan(source)
    output_path = _resolve_output_path(scan, output)
    start_time = time.perf_counter()
    results = unmix(scan, wavelengths_nm, **options)
    elapsed_s = time.perf_counter() - start_time
    destination = _prepare_destination(scan, output_path)
    return {
        name: StoredReconstruction(
            destination, store_result(destination, result), scan.header.simulated, elapsed_s, 1, result
        )
        for name, result in results.items()
    }


def store_result(scan_path: str | Path, result: Result, evidence: bool = True) -> StoredResult:
    """Add `result` to a scan, after its earlier results.

    With `evidence`, the residual is computed and a PNG preview is rendered. The classical image is stored if it has
    been computed. `load_result` computes what was omitted.
    """
    scan = StoredScan(expand_user_path(scan_path))
    preview_png = None
    if evidence:
        _ = result.residual
        preview_png = render_preview_png(result, scan.header.simulated)
    # An unmixed image, or one that `reconstruct` did not make, never answers a request for a reconstruction.
    is_reconstruction = not _is_unmixed(result) and result.input_frame_count is not None
    request_digest = compute_request_digest(result.request) if is_reconstruction else None
    return add_result(scan.path, result, preview_png, request_digest)


def load_result(scan_path: str | Path, name: str | int | None = None) -> Result:
    """Load the result numbered `name`. A residual or classical image that was not stored is computed on first use.

    The default is the newest result. If the scan has since gained frames for its time point, it is reconstructed
    again from all of them, and the scan is not changed.
    """
    scan_path = expand_user_path(scan_path)
    stored_result = find_result(scan_path, name)
    stored = stored_result.load()
    if name is None and is_outdated(scan := StoredScan(scan_path), stored_result.info):
        updated = repeat_reconstruction(scan, stored, stored.frame, method=stored.request.get("method"))
        note = Note(f"The scan gained frames after result {int(stored_result.name)}, so this image was made again.")
        return replace(updated, notes=(*updated.notes, note))

    @cache
    def get_repeated_result() -> Result | None:
        """Return None if the image cannot be reproduced, because its frames or its weights have changed."""
        try:
            scan = open_scan(scan_path)
            repeated = (
                None if is_outdated(scan, stored_result.info) else repeat_reconstruction(scan, stored, stored.frame)
            )
        except InputError:
            return None
        return repeated if repeated and repeated.weights_sha256 == stored.weights_sha256 else None

    def compute_residual() -> float | None:
        if stored.residual is None and (repeated := get_repeated_result()):
            return repeated.residual
        return stored.residual

    def compute_classical() -> Result | None:
        if stored.classical is None and stored.weights_sha256 and (repeated := get_repeated_result()):
            return repeated.classical
        return stored.classical

    return replace(stored, compute_residual=compute_residual, compute_classical=compute_classical)


def repeat_reconstruction(scan: Scan, template: Result, frame: int | None, **changes: Any) -> Result:
    """Reconstruct time point `frame` in the same way as `template`, except for the options in `changes`.

    The method, signal and sound speed that were resolved for `template` are reused, so that the images compare. A speed
    that the caller did not specify follows the bath temperature.
    """
    options = derive_frame_options(scan, template, frame or 0) | changes
    if _is_unmixed(template):
        result = unmix(scan, frame=frame, **derive_unmixing_options(template), **options)[str(template.component)]
    else:
        result = reconstruct(scan, frame=frame, **options)

    request = {name: value for name, value in template.request.items() if name not in (*changes, *_PER_CALL_OPTIONS)}
    request |= serialize_request(check_options(template.modality, frame=frame, **changes))
    corrections = [note for note in template.notes if note.code == "setting_corrected"]
    is_speed_inherited = template.modality == "pat" and _SPEED_OPTION not in changes
    return replace(result, request=request, notes=(*result.notes, *(corrections if is_speed_inherited else ())))


def derive_frame_options(scan: Scan, template: Result, frame: int) -> dict[str, Any]:
    """Return the arguments of `reconstruct`, without `frame`, that apply `template`'s options to that time point."""
    option_names = import_modality_module(template.modality).OPTIONS.model_fields.keys() - set(_PER_CALL_OPTIONS)
    options = {name: value for name, value in template.options.items() if name in option_names}
    options["method"] = template.method
    if "projections" not in template.request:
        options.pop("projections", None)  # it counts the projections of a time point that may have been incomplete
    if options.get(_SPEED_OPTION) and template.request.get(_SPEED_OPTION) in (None, "auto"):
        from tomoscope.reconstruction.pat.sound_speed import compute_speed_drift

        options[_SPEED_OPTION] += compute_speed_drift(scan, template.frame, frame)
    return options


def is_outdated(scan: Scan, info: ResultInfo) -> bool:
    """Return whether a result's time point has gained frames since it was reconstructed."""
    return info.input_frame_count is not None and info.input_frame_count != count_input_frames(scan, info.frame)


def is_reusable(scan: Scan, info: ResultInfo, template: Result) -> bool:
    """Return whether a stored result is what `repeat_reconstruction(scan, like, info.frame)` would compute."""
    if (info.method, info.component, info.weights_sha256) != (
        template.method,
        template.component,
        template.weights_sha256,
    ):
        return False
    compared_names = (info.options.keys() | template.options.keys()) - {
        *_PER_CALL_OPTIONS,
        *DATA_DESCRIPTIONS,
        _SPEED_OPTION,
    }
    if any(info.options.get(name) != template.options.get(name) for name in compared_names):
        return False
    expected_m_s = derive_frame_options(scan, template, info.frame).get(_SPEED_OPTION) or 0
    is_same_speed = math.isclose(info.options.get(_SPEED_OPTION) or 0, expected_m_s, abs_tol=_SPEED_TOLERANCE_M_S)
    return is_same_speed and not is_outdated(scan, info)


def compute_request_digest(request: Mapping[str, Any]) -> str | None:
    """Return the SHA-256 of a `Result.request`, with files replaced by their contents. None if one is unreadable."""
    options = {name: value for name, value in request.items() if name not in _PER_CALL_OPTIONS}
    try:
        if weights_path := options.get("weights"):
            with Path(weights_path).open("rb") as file:
                options["weights"] = hashlib.file_digest(file, "sha256").hexdigest()
        if isinstance(options.get("sample"), str) and (sample := load_sample(options["sample"])):
            options["sample"] = sample.model_dump(mode="json")
    except OSError, InputError:
        return None
    return hashlib.sha256(json.dumps(options, sort_keys=True).encode()).hexdigest()


def _is_unmixed(result: Result) -> bool:
    """An FMT result's `component` is its dye."""
    return result.modality == "pat" and result.component is not None


def _resolve_output_path(scan: Scan, output: str | Path | None) -> Path | None:
    """Return the scan that will hold the results, or None for an unused name. Reject one that cannot be written."""
    output_path = None if output is None else expand_user_path(output)
    if isinstance(scan, StoredScan) and (output_path is None or output_path.resolve() == scan.path.resolve()):
        if not os.access(scan.path / layout.RESULTS, os.W_OK):
            raise InputError(f"{scan.path} is read-only: name a new scan for the result with --output.")
        return scan.path
    if output_path is not None:
        check_path_unused(output_path)
    return output_path


def _prepare_destination(scan: Scan, output_path: Path | None, sample: Any = None) -> Path:
    """Copy `scan` to `output_path`, unless it is already there, and return the stored scan's path."""
    if output_path == scan.path:
        return scan.path
    destination = output_path or find_unused_path(Path(), get_scan_stem(scan.path), ".zarr")
    copy_scan(scan, destination, scan.header.copy_with(sample=scan.header.sample or load_sample(sample)))
    return destination
