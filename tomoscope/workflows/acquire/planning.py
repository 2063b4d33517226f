"""Resolves a scan's prerequisites: profile, protocol, rig, path and header."""

import re
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from tomoscope.acquisition.fmt.rig import FmtRig
from tomoscope.acquisition.modalities import get_planner
from tomoscope.acquisition.pat.rig import PatRig
from tomoscope.acquisition.readiness import check_modality, validate_protocol
from tomoscope.core.errors import InputError
from tomoscope.core.instrument.profile import Profile, load_profile, parse_profile
from tomoscope.core.protocol import FmtProtocol, PatProtocol, Protocol
from tomoscope.core.record import read_yaml
from tomoscope.core.sample import Sample
from tomoscope.core.scan import ScanHeader
from tomoscope.simulator.factory import create_connections
from tomoscope.storage.calibrations import list_calibration_warnings
from tomoscope.storage.files import find_unused_path
from tomoscope.storage.store.reader import StoredScan

_MAX_NAME_PART_CHARACTERS = 40
_MAX_NAME_PART_BYTES = 80  # a file name holds at most 255 bytes
# Profile settings that must not change within a scan, because its frames would not be comparable.
_FIXED_SETTINGS = (
    "geometry",
    "samples",
    "linear_stage.zero_height_mm",
    "linear_stage.reversed",
    "ring.channels",
    "camera.roi",
    "camera.binning",
    "camera.properties",  # the amplifier and the readout mode set the bias and the conversion gain
)


def drop_none_values(**fields: Any) -> dict[str, Any]:
    """Return the fields whose value is not None."""
    return {name: value for name, value in fields.items() if value is not None}


def resolve_profile(source: Profile | str | Path | None, **simulation: Any) -> Profile:
    """Load a profile by name or path, and replace fields of its `simulation` section."""
    profile = load_profile(source) if isinstance(source, str | Path | None) else source
    if changes := drop_none_values(**simulation):
        if profile.simulation is None:
            raise InputError(f"Only a simulated rig takes {', '.join(changes)}, and '{profile.name}' is a real one.")
        if unknown_names := sorted(changes.keys() - type(profile.simulation).model_fields.keys()):
            raise InputError(f"A simulated {profile.modality.upper()} rig takes no {', '.join(unknown_names)}.")
        profile = profile.copy_with(simulation=profile.simulation.copy_with(**changes))
    resolved_profile: Profile = get_planner(profile).resolve_profile(profile)
    return resolved_profile


def create_rig(profile: Profile, realtime: bool) -> FmtRig | PatRig:
    """Construct the rig of a profile from `resolve_profile`, on real or simulated connections. No device is opened."""
    rig: FmtRig | PatRig = get_planner(profile).create_rig(profile, create_connections(profile, realtime))
    return rig


def load_protocol(profile: Profile, source: Protocol | str | Path | None = None, **changes: Any) -> Protocol:
    """Return the profile's default protocol, overridden by `source` and then by `changes`.

    `source` is a protocol, a YAML file or a stored scan.
    """
    protocol: Protocol = profile.protocol
    if isinstance(source, str | Path):
        fields = _read_protocol_fields(source)
        if fields.get("modality", profile.modality) != profile.modality:
            raise InputError(f"{source} is not a protocol for {profile.modality.upper()}, as '{profile.name}' needs.")
        protocol = _override_protocol(protocol, fields, str(source))
    elif source is not None:
        check_modality(profile, source)
        protocol = source
    changes = drop_none_values(**changes)
    if unknown_names := sorted(changes.keys() - type(protocol).model_fields.keys()):
        raise InputError(f"A scan on '{profile.name}' takes no {', '.join(unknown_names)}.")
    resolved_protocol: Protocol = get_planner(profile).normalise_protocol(
        profile, _override_protocol(protocol, changes, "")
    )
    validate_protocol(profile, resolved_protocol)
    return resolved_protocol


def _read_protocol_fields(source: str | Path) -> Mapping[str, Any]:
    if not Path(source).is_dir():
        return read_yaml(source)
    if stored_protocol := StoredScan(Path(source)).header.protocol:
        return dict(stored_protocol)
    raise InputError(f"{source} was imported, so it has no protocol to reuse.")


def _override_protocol(protocol: Protocol, fields: Mapping[str, Any], source_name: str) -> Protocol:
    """A `schedule` in `fields` replaces the protocol's `frames` and `interval_s`, and the reverse."""
    dropped_names = {"frames", "interval_s"} if fields.get("schedule") else set()
    if fields.keys() & {"frames", "interval_s"}:
        dropped_names.add("schedule")
    inherited_fields = {name: value for name, value in protocol if name not in dropped_names}
    return protocol.parse(inherited_fields | dict(fields), source_name)


def generate_scan_path(directory: str | Path, profile: Profile, sample: Sample) -> Path:
    """Return an unused path in `directory`, named after the study, the animal, the modality and the time."""
    labels = [_sanitize_label(sample.study), _sanitize_label(sample.animal)]
    stem = "_".join([*filter(None, labels), profile.modality, f"{datetime.now():%Y%m%d-%H%M%S}"])
    return find_unused_path(Path(directory), stem, ".zarr")


def _sanitize_label(label: str) -> str:
    slug = re.sub(r"[^\w-]+", "-", label).strip("-")[:_MAX_NAME_PART_CHARACTERS]
    return slug.encode()[:_MAX_NAME_PART_BYTES].decode(errors="ignore")


def resolve_scan_plan(profile: Profile, protocol: Protocol, sample: Sample | None) -> tuple[Protocol, Sample]:
    """Merge `sample` over the profile's, add its required settings to `protocol`, and validate the result."""
    sample = sample.merge_over(profile.sample) if sample else profile.sample
    check_modality(profile, protocol)
    planner = get_planner(profile)
    protocol = planner.resolve_protocol(profile, planner.normalise_protocol(profile, protocol), sample)
    validate_protocol(profile, protocol)
    if isinstance(protocol, PatProtocol) and protocol.spectra:
        from tomoscope.analysis.unmixing import check_wavelengths  # slow to import

        check_wavelengths(protocol.wavelengths_nm, protocol.spectra)
    return protocol, sample


def build_header(rig: FmtRig | PatRig, protocol: Protocol, sample: Sample) -> ScanHeader:
    profile = rig.profile
    probes = protocol.dyes if isinstance(protocol, FmtProtocol) and protocol.dyes else (sample.probe,)
    warnings = (note for probe in probes for note in list_calibration_warnings(profile, rig.identities, probe))
    fields: dict[str, Any] = {
        "modality": profile.modality,
        "simulated": profile.simulated,
        "instrument": profile.name,
        "profile": profile.model_dump(mode="json", exclude={"sample"}) | {"identities": rig.identities},
        "protocol": protocol,
        "sample": sample,
        "truth": rig.simulator.get_ground_truth() if rig.simulator else None,
        "notes": list(dict.fromkeys(warnings)),
        **get_planner(profile).build_header_fields(rig, protocol),
    }
    return ScanHeader(**fields)


def _open_incomplete_scan(path: str | Path) -> tuple[StoredScan, Protocol]:
    scan = StoredScan(Path(path))
    if scan.header.protocol is None or scan.header.profile is None:
        raise InputError(f"{path} was imported, not acquired, so it cannot be resumed.")
    if scan.complete:
        raise InputError(f"{path} is complete, so there is nothing to resume.")
    return scan, scan.header.protocol


def open_resumable_scan(path: str | Path, profile: Profile) -> tuple[StoredScan, Protocol]:
    """Return the scan and its protocol. Raise InputError if frames from `profile` would not match the stored ones."""
    scan, protocol = _open_incomplete_scan(path)
    if (scan.header.instrument, scan.header.modality) != (profile.name, profile.modality):
        raise InputError(f"{path} was started on '{scan.header.instrument}', so '{profile.name}' cannot resume it.")
    stored_fields = scan.header.profile or {}
    current_fields = profile.model_dump(mode="json")
    if bool(stored_fields.get("simulation")) != profile.simulated:
        raise InputError(f"{path} cannot hold both simulated and measured frames.")
    for setting in _FIXED_SETTINGS:
        if _get_setting(stored_fields, setting) != _get_setting(current_fields, setting):
            raise InputError(f"The profile's {setting} has changed since {path} was started: change it back.")
    return scan, protocol


def _get_setting(profile_fields: Mapping[str, Any], dotted_name: str) -> Any:
    section_name, _, key = dotted_name.partition(".")
    section = profile_fields.get(section_name)
    return (section or {}).get(key) if key else section


def load_resume_profile(path: str | Path) -> Profile:
    """Return the profile that the scan was started with, reread from its file, because port names can change."""
    scan, _ = _open_incomplete_scan(path)
    stored_fields = dict(scan.header.profile or {})
    stored_fields.pop("identities", None)
    profile = parse_profile(stored_fields, str(path))
    if profile.simulation and not profile.simulation.server_port:
        return profile.copy_with(simulation=profile.simulation.copy_with(faults=()))
    # A scan is untrusted input, so neither its header nor a file inside it may select ports or libraries.
    source = profile.source
    if source is None or not source.is_file() or source.resolve().is_relative_to(Path(path).resolve()):
        raise InputError(f"The profile that {path} was started with is not here: name it with --profile.")
    return resolve_profile(source)
