"""Each instrument's dated calibrations, and whether the newest is still valid.

Every save writes a complete record to a new file, so deleting the later files restores an earlier calibration.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import ValidationError

from tomoscope.core.arrays import Array
from tomoscope.core.instrument.calibration import Calibration, Crosstalk, Dye, Fit, find_dye_name
from tomoscope.core.instrument.profile import FmtProfile, Profile
from tomoscope.core.notes import Note
from tomoscope.core.paths.bundled import get_bundled_directory
from tomoscope.core.paths.home import get_home_directory
from tomoscope.core.record import Record, read_yaml
from tomoscope.storage.files import create_atomically, write_synced

type Identities = Mapping[str, str]  # each connected device's identification string, by role


class _ValidityRule(NamedTuple):
    max_age_days: int
    profile_sections: tuple[str, ...]  # a change in any of these invalidates the fit


_OPTICAL_SECTIONS = ("camera", "filters", "laser")
_VALIDITY_RULES = {
    "fmt": {
        "dark": _ValidityRule(90, ("camera",)),
        "flat": _ValidityRule(180, ("camera",)),
        "gain": _ValidityRule(90, ("camera",)),
        "axis": _ValidityRule(30, ("camera", "geometry", "stage")),
        "spot": _ValidityRule(30, ("geometry", "laser")),
        "bleed": _ValidityRule(90, _OPTICAL_SECTIONS),
        "crosstalk": _ValidityRule(180, _OPTICAL_SECTIONS),
        "dye": _ValidityRule(180, _OPTICAL_SECTIONS),
        "reference": _ValidityRule(365, _OPTICAL_SECTIONS),
    },
    "pat": {
        "ring": _ValidityRule(90, ("ring", "geometry")),
        "reference": _ValidityRule(365, ("ring", "geometry", "laser")),
    },
}
_BACKLIGHT_ROUTINES = ("flat", "axis")
_OPTIONAL_ROUTINES = ("dye", "reference")  # a scan is correct without them
# The device settings that affect measurements. A changed port or timeout does not require recalibration.
_MEASUREMENT_FIELDS = {
    "driver",
    "adapter",
    "device",
    "properties",
    "binning",
    "roi",
    "temperature_c",
    "channels",
    "plugin",
}
_RECONSTRUCTION_FIELDS = {"sound_speed_m_s", "signal", "field_of_view_mm"}  # these do not describe the hardware
_PORT_IDENTIFIED_DRIVERS = ("stream", "serial-line")


def get_instrument_directory(profile: Profile) -> Path:
    """Return the directory of an instrument's calibrations and QC runs. Simulated rigs have separate ones."""
    slug = re.sub(r"[^a-z0-9]+", "-", profile.name.lower()).strip("-")[:40]
    return (
        get_home_directory()
        / ("simulated" if profile.simulated else "instruments")
        / f"{slug}-{_compute_digest(profile.name)}"
    )


def save_dated_record(directory: Path, record: Record, created: datetime) -> Path:
    """Write `record` under a file name that sorts by `created`."""
    path = directory / f"{created.astimezone(UTC):%Y-%m-%dT%H%M%S.%f}Z.json"
    with create_atomically(path) as temporary_path:
        write_synced(temporary_path, record.model_dump_json(exclude_none=True).encode())
    return path


def list_dated_files(directory: Path) -> list[Path]:
    """Return the files that `save_dated_record` wrote, oldest first."""
    return sorted(directory.glob("[0-9]*Z.json"))


def save_fit(profile: Profile, fit: Fit, identities: Identities | None = None) -> Path:
    """Timestamp `fit`, and store a new calibration in which it replaces the previous fit of its kind."""
    timestamp, routine_name = datetime.now(UTC), _get_routine_name(fit)
    fit = fit.copy_with(created=timestamp, setup=_compute_fit_digests(profile, fit, identities))
    previous_calibration = _load_latest_calibration(profile) or Calibration(instrument=profile.name, created=timestamp)
    changes: dict[str, Any] = {routine_name: fit}
    if isinstance(fit, Dye):
        other_dyes = (dye for dye in previous_calibration.dyes if dye is not previous_calibration.find_dye(fit.name))
        changes = {"dyes": (*other_dyes, fit)}
    if (
        previous_calibration.created >= timestamp and not previous_calibration.factory
    ):  # after a clock rollback, the record must sort last
        timestamp = previous_calibration.created + timedelta(microseconds=1)
    return save_dated_record(
        get_instrument_directory(profile) / "calibrations",
        previous_calibration.copy_with(created=timestamp, **changes),
        timestamp,
    )


def load_current_calibration(
    profile: Profile, identities: Identities | None = None, elements: Array | list[int] | None = None
) -> Calibration | None:
    """Return the fits that match the rig's current setup, with a ring's restricted to `elements`.

    A stale fit is included, as the best estimate. A fit made with other settings or devices is excluded.
    """
    if (latest_calibration := _load_latest_calibration(profile)) is None:
        return None
    valid_fits = [fit for fit in _list_fits(latest_calibration) if not _find_changed_sections(profile, fit, identities)]
    fits_by_routine: dict[str, Any] = {_get_routine_name(fit): fit for fit in valid_fits if not isinstance(fit, Dye)}
    if "ring" in fits_by_routine and elements is not None:
        fits_by_routine["ring"] = fits_by_routine["ring"].select_elements(elements)
    dyes = tuple(fit for fit in valid_fits if isinstance(fit, Dye))
    return Calibration(
        instrument=latest_calibration.instrument,
        created=latest_calibration.created,
        factory=latest_calibration.factory,
        dyes=dyes,
        **fits_by_routine,
    )


class CalibrationStatus(NamedTuple):
    """The status of one calibration routine's fit."""

    name: str
    state: Literal["current", "built in", "stale", "mismatched", "missing"]
    created: datetime | None = None
    problem: str = ""  # completes the sentence "The calibration of NAME ..."
    probe: str = ""  # of a dilution series

    @property
    def is_usable(self) -> bool:
        return self.state not in ("mismatched", "missing")


def list_calibration_statuses(profile: Profile, identities: Identities | None = None) -> list[CalibrationStatus]:
    """Return a status for each routine that the rig supports, and for each additional dye."""
    latest_calibration = _load_latest_calibration(profile)
    is_factory = bool(latest_calibration and latest_calibration.factory)
    statuses = []
    for name, rule in _VALIDITY_RULES[profile.modality].items():
        if name in _BACKLIGHT_ROUTINES and "backlight" not in profile.devices:
            continue
        if name == "crosstalk" and not _list_dye_names(profile):
            continue
        fits = [fit for fit in _list_fits(latest_calibration) if _get_routine_name(fit) == name]
        if not fits:
            statuses.append(
                CalibrationStatus(name, "built in")
                if is_factory
                else CalibrationStatus(name, "missing", None, "has not been done")
            )
        for fit in fits:
            state: Literal["current", "built in", "stale", "mismatched"] = "current" if fit.created else "built in"
            age_days = (datetime.now(UTC) - fit.created).days if fit.created and not is_factory else 0
            problem = ""
            if sections := _find_changed_sections(profile, fit, identities):
                state, problem = "mismatched", f"was made with another {' and '.join(sections)} set-up, and is not used"
            elif age_days > rule.max_age_days:
                state, problem = "stale", f"is stale, at {age_days} days old"
            statuses.append(CalibrationStatus(name, state, fit.created, problem, getattr(fit, "name", "")))
    return statuses


def list_calibration_warnings(profile: Profile, identities: Identities | None = None, probe: str = "") -> list[Note]:
    """Return the warnings to show before a scan, one for each kind of problem."""
    warnings: list[str] = []
    latest_calibration = _load_latest_calibration(profile, warnings)
    dye = latest_calibration.find_dye(probe) if latest_calibration else None
    names_by_problem: dict[str, list[str]] = {}
    for status in list_calibration_statuses(profile, identities):
        if status.problem and (status.name not in _OPTIONAL_ROUTINES or (dye and status.probe == dye.name)):
            names_by_problem.setdefault(status.problem, []).append(status.name)
    warnings += (
        f"The calibration of {', '.join(names)} {problem}: run 'tomoscope calibrate {' '.join(names)}'."
        for problem, names in names_by_problem.items()
    )
    if probe and not dye and "dye" in _VALIDITY_RULES[profile.modality]:
        warnings.append(f"The probe '{probe}' has no dilution series, so amounts will not be in picomoles.")
    return [Note(warning, "calibration_due") for warning in warnings]


def _list_fits(calibration: Calibration | None) -> list[Fit]:
    return [*(fit for _, fit in calibration if isinstance(fit, Fit)), *calibration.dyes] if calibration else []


def _load_latest_calibration(profile: Profile, warnings: list[str] | None = None) -> Calibration | None:
    """Return the newest readable record. A damaged one is skipped with an entry in `warnings`, so scans can proceed."""
    for path in reversed(list_dated_files(get_instrument_directory(profile) / "calibrations")):
        try:
            return Calibration.model_validate_json(path.read_bytes())
        except OSError, ValidationError:
            if warnings is not None:
                warnings.append(
                    f"The calibration in {path} cannot be read, and is not used: restore or remove the file."
                )
    if getattr(profile.simulation, "calibrated", profile.simulated):
        factory_fields = read_yaml(get_bundled_directory("calibration") / "simulated.yaml")[profile.modality]
        return Calibration.parse(factory_fields | {"instrument": profile.name, "factory": True})
    return None


def _get_routine_name(fit: Fit) -> str:
    return type(fit).__name__.lower()


def _list_dye_names(profile: Profile) -> list[str]:
    return list(profile.dyes) if isinstance(profile, FmtProfile) else []


def _compute_fit_digests(profile: Profile, fit: Fit, identities: Identities | None) -> dict[str, str]:
    """Return the setup digests of `fit`. One that concerns the profile's dyes depends on their lasers and filters."""
    routine_name = _get_routine_name(fit)

    def compute_dye_digests(name: str) -> dict[str, str]:
        if not (isinstance(profile, FmtProfile) and (dye := find_dye_name(name, profile.dyes))):
            return _compute_setup_digests(profile, routine_name, identities)
        dye_identities = dict(identities or {})
        laser_identity = dye_identities.get(profile.get_laser_name(dye))
        dye_identities.pop("laser", None)
        dye_identities |= {"laser": laser_identity} if laser_identity else {}
        return _compute_setup_digests(profile.select_dye(dye), routine_name, dye_identities)

    if isinstance(fit, Crosstalk):
        return {f"{key}.{dye}": digest for dye in fit.fractions for key, digest in compute_dye_digests(dye).items()}
    return compute_dye_digests(fit.name if isinstance(fit, Dye) else "")


def _compute_setup_digests(profile: Profile, routine_name: str, identities: Identities | None) -> dict[str, str]:
    """Return a digest of each profile section and device identity that `routine_name` depends on."""
    digests = {}
    for section in _VALIDITY_RULES[profile.modality][routine_name].profile_sections:
        if (settings := getattr(profile, section)) is not None:
            included_fields = _MEASUREMENT_FIELDS if section in profile.devices else None
            fields = settings.model_dump(
                mode="json", include=included_fields, exclude=_RECONSTRUCTION_FIELDS, exclude_defaults=True
            )
            digests[section] = _compute_digest(fields)
        if identities and section in identities and getattr(settings, "driver", None) not in _PORT_IDENTIFIED_DRIVERS:
            digests[f"{section}.identity"] = _compute_digest(identities[section])
    return digests


def _find_changed_sections(profile: Profile, fit: Fit, identities: Identities | None) -> list[str]:
    """Return the profile sections whose digests differ from those stored in `fit`."""
    if _get_routine_name(fit) not in _VALIDITY_RULES[profile.modality]:
        return ["instrument"]
    digests = _compute_fit_digests(profile, fit, identities)
    changed_keys = (key for key, stored_digest in fit.setup.items() if digests.get(key, stored_digest) != stored_digest)
    return sorted({key.partition(".")[0] for key in changed_keys})


def _compute_digest(value: Any) -> str:
    """Return a SHA-256 prefix of `value`. Floats are rounded, because their last bits are platform-dependent."""
    rounded = json.loads(json.dumps(value), parse_float=lambda text: round(float(text), 6) + 0.0)
    return hashlib.sha256(json.dumps(rounded, sort_keys=True).encode()).hexdigest()[:8]
