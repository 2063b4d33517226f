"""Validation, estimates and header fields of a PAT scan."""

from typing import Any

from tomoscope.acquisition.pat.rig import PatRig, get_array_geometry, open_recording, select_elements
from tomoscope.acquisition.pat.runner import PatRunner
from tomoscope.acquisition.planner import Planner
from tomoscope.acquisition.stages import estimate_height_moves_s
from tomoscope.core.channels import SINOGRAM
from tomoscope.core.errors import InputError
from tomoscope.core.instrument.calibration import apply_geometry_calibration
from tomoscope.core.instrument.devices import ReplaySettings, StreamSettings
from tomoscope.core.instrument.profile import PatProfile
from tomoscope.core.protocol import FrameEvent, PatProtocol
from tomoscope.drivers.connections import Connections
from tomoscope.storage.calibrations import load_current_calibration

_BYTES_PER_SAMPLE = 2


class PatPlanner(Planner[PatProfile, PatProtocol, PatRig]):
    runner_type = PatRunner

    def create_rig(self, profile: PatProfile, connections: Connections) -> PatRig:
        return PatRig(profile, connections)

    def resolve_profile(self, profile: PatProfile) -> PatProfile:
        """Take the geometry, sample count and wavelengths that the profile omits from the recording it replays."""
        if profile.geometry and profile.samples:
            return profile
        recording = open_recording(profile)
        assert recording is not None
        header, protocol = recording.header, profile.protocol
        if header.wavelengths_nm and "wavelengths_nm" not in protocol.model_fields_set:
            protocol = protocol.copy_with(wavelengths_nm=header.wavelengths_nm)
        sample_count = profile.samples or recording.read(SINOGRAM, 0).shape[-1]
        return profile.copy_with(geometry=profile.geometry or header.geometry, samples=sample_count, protocol=protocol)

    def validate_protocol(self, profile: PatProfile, protocol: PatProtocol) -> None:
        select_elements(profile, protocol)
        min_nm, max_nm = profile.wavelength_range_nm
        for wavelength_nm in protocol.wavelengths_nm:
            if not min_nm <= wavelength_nm <= max_nm:
                raise InputError(f"This rig's laser gives {min_nm:g} to {max_nm:g} nm, not {wavelength_nm:g} nm.")

    def estimate_preparation_s(self, profile: PatProfile, protocol: PatProtocol) -> float:
        return 1 / profile.ring.rate_hz  # the first pulse is discarded

    def estimate_event_s(self, profile: PatProfile, protocol: PatProtocol, event: FrameEvent) -> float:
        return len(protocol.wavelengths_nm) / profile.ring.rate_hz

    def estimate_point_s(self, profile: PatProfile, protocol: PatProtocol) -> float:
        """Recording restarts after each move, and its first pulse is discarded."""
        restart_count = len(protocol.heights_mm) if len(protocol.heights_mm) > 1 else 0
        moves_s = estimate_height_moves_s(profile, protocol) + restart_count / profile.ring.rate_hz
        return super().estimate_point_s(profile, protocol) + moves_s

    def estimate_raw_bytes(self, rig: PatRig, protocol: PatProtocol) -> int:
        traces_per_frame = len(protocol.wavelengths_nm) * len(select_elements(rig.profile, protocol))
        return protocol.event_count * traces_per_frame * (rig.profile.samples or 0) * _BYTES_PER_SAMPLE

    def build_header_fields(self, rig: PatRig, protocol: PatProtocol) -> dict[str, Any]:
        array_geometry = get_array_geometry(rig.profile)
        elements = select_elements(rig.profile, protocol)
        geometry = array_geometry.copy_with(
            positions_mm=tuple(array_geometry.positions_mm[element] for element in elements)
        )
        if rig.recording is None:
            calibration = load_current_calibration(rig.profile, rig.identities, elements)
            geometry = apply_geometry_calibration(geometry, calibration)
            return {"geometry": geometry, "calibration": calibration, "wavelengths_nm": protocol.wavelengths_nm}
        recorded_header = rig.recording.header
        calibration = (
            recorded_header.calibration if array_geometry == recorded_header.geometry else None
        )  # already applied to that geometry
        if calibration and calibration.ring:
            calibration = calibration.copy_with(ring=calibration.ring.select_elements(elements))
        return {
            "geometry": geometry,
            "calibration": calibration,
            "wavelengths_nm": protocol.wavelengths_nm if recorded_header.wavelengths_nm else (),
            "simulated": recorded_header.simulated,
            "unit": recorded_header.unit,
            "notes": [f"These frames are a replay of {rig.recording.path.name}."],
        }

    def list_rig_warnings(self, rig: PatRig) -> list[str]:
        ring, warnings = rig.profile.ring, []
        if rig.profile.laser is None and not isinstance(ring, ReplaySettings):
            warnings.append("laser: the profile has none, so tomoscope cannot switch the light off. Add a shutter.")
        if isinstance(ring, StreamSettings) and ring.host not in ("localhost", "127.0.0.1"):
            warnings.append(f"ring: listens on {ring.host}, and accepts frames from any sender. Use a private network.")
        return warnings
