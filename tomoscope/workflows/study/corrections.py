"""Corrects a scan's study design after acquisition, and excludes a scan from its study."""

from pathlib import Path
from typing import Any

from tomoscope.core.errors import InputError, ScanError
from tomoscope.core.parsing.quantities import is_dose
from tomoscope.core.paths.home import expand_user_path
from tomoscope.core.sample import BASELINE, DESIGN_FIELDS, Sample
from tomoscope.storage.files import format_error
from tomoscope.storage.store.edits import EXCLUDED, Edit, append_edit, lock_edits
from tomoscope.storage.store.reader import StoredScan, is_stored_scan
from tomoscope.workflows.study.design import load_scan_design


def edit_scan(scan_path: str | Path, *, reason: str = "", excluded: str | None = None, **fields: Any) -> StoredScan:
    """Correct the sample's `fields`, and return the corrected scan. Edits are logged; originals are preserved.

    `fields` are any of `DESIGN_FIELDS`; "" or None clears one. `excluded` is the reason to exclude the scan from its
    study, and "" includes it again. `reason` is logged with the changes. Unchanged values are not logged.
    """
    path = expand_user_path(scan_path)
    if not is_stored_scan(path):
        raise InputError(f"{path} is not a tomoscope scan, so it cannot be edited", cli_hint="import it first.")
    requested_fields = _validate_changes(fields)
    header = StoredScan(path).header
    if requested_fields and header.modality == "fmt" and header.sample is None:
        raise InputError(f"{path} has no sample to correct: import it again with a sample file.")
    if excluded is not None:
        requested_fields[EXCLUDED] = excluded.strip()
    try:
        with lock_edits(path):
            design = load_scan_design(path)
            current_fields = design.sample.model_dump(mode="json") | {EXCLUDED: design.exclusion_reason}
            stored_fields = (StoredScan(path).header.sample or Sample()).model_dump(
                mode="json", include=set(DESIGN_FIELDS)
            )
            if requested_fields.get("baseline") is False and current_fields["timepoint"].strip().casefold() == BASELINE:
                requested_fields.setdefault("timepoint", "")
            changes = {
                name: value
                for name, value in requested_fields.items()
                if value != current_fields[name] or value != stored_fields.get(name, value)
            }
            if "dose" in changes and changes["dose"] and not is_dose(changes["dose"]):
                raise InputError(f"dose {changes['dose']!r} needs a number and a unit, such as 2 nmol or 0.5 mg/kg.")
            if changes:
                append_edit(
                    path,
                    Edit(changes=changes, previous={name: current_fields[name] for name in changes}, reason=reason),
                )
    except OSError as error:
        raise ScanError(f"The edit could not be stored in {path}: {format_error(error)}.") from None
    return StoredScan(path)


def exclude_scan(scan_path: str | Path, reason: str) -> StoredScan:
    """Exclude a scan from its study's means, baselines and registration. `edit_scan(path, excluded="")` undoes it."""
    if not reason.strip():
        raise InputError("Give a reason for excluding the scan.")
    return edit_scan(scan_path, excluded=reason)


def _validate_changes(fields: dict[str, Any]) -> dict[str, Any]:
    """Return `fields` as JSON values. A baseline clears the time point, and a time point clears the baseline."""
    if unknown_names := sorted(fields.keys() - set(DESIGN_FIELDS)):
        raise InputError(f"{unknown_names[0]} cannot be edited; the editable fields are {', '.join(DESIGN_FIELDS)}.")
    sample = Sample.parse({name: value for name, value in fields.items() if value not in (None, "")})
    if sample.is_baseline:
        sample = sample.copy_with(baseline=True, timepoint="")
    names = {*fields, "baseline", "timepoint"} if sample.baseline or sample.timepoint else set(fields)
    return sample.model_dump(mode="json", include=names)
