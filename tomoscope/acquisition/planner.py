"""The abstract interface for modality-specific planning. `modalities.py` has the table of implementations."""

from abc import ABC, abstractmethod
from typing import Any

from tomoscope.acquisition.rig import Rig
from tomoscope.acquisition.runner import ScanRunner
from tomoscope.core.instrument.profile import Profile
from tomoscope.core.protocol import FrameEvent, Series
from tomoscope.core.sample import Sample
from tomoscope.drivers.connections import Connections


class Planner[ProfileT: Profile, ProtocolT: Series, RigT: Rig[Any]](ABC):
    """Validates and estimates one modality's scans, and constructs its rig. No method sends a device a command."""

    runner_type: type[ScanRunner[RigT, ProtocolT]]

    @abstractmethod
    def create_rig(self, profile: ProfileT, connections: Connections) -> RigT: ...

    def resolve_profile(self, profile: ProfileT) -> ProfileT:
        """Return the profile with any omitted fields filled in."""
        return profile

    def normalise_protocol(self, profile: ProfileT, protocol: ProtocolT) -> ProtocolT:
        """Return an equivalent protocol with the profile's dye names and defaults, for `validate_protocol`."""
        return protocol

    def resolve_protocol(self, profile: ProfileT, protocol: ProtocolT, sample: Sample) -> ProtocolT:
        """Return the protocol with any additions that `sample` requires."""
        return protocol

    @abstractmethod
    def validate_protocol(self, profile: ProfileT, protocol: ProtocolT) -> None:
        """Raise InputError for a protocol outside the profile's limits."""

    @abstractmethod
    def estimate_preparation_s(self, profile: ProfileT, protocol: ProtocolT) -> float:
        """Estimate the duration of the work that precedes the series."""

    @abstractmethod
    def estimate_event_s(self, profile: ProfileT, protocol: ProtocolT, event: FrameEvent) -> float:
        """Estimate the duration of `event`, including the stage travel time amortised over the frames."""

    def estimate_point_s(self, profile: ProfileT, protocol: ProtocolT) -> float:
        return sum(self.estimate_event_s(profile, protocol, event) for event in protocol.list_point_events(0))

    @abstractmethod
    def estimate_raw_bytes(self, rig: RigT, protocol: ProtocolT) -> int:
        """Estimate the size of the whole scan before compression."""

    @abstractmethod
    def build_header_fields(self, rig: RigT, protocol: ProtocolT) -> dict[str, Any]:
        """Return the modality-specific fields of the scan's header."""

    def find_device_faults(self, rig: RigT, protocol: ProtocolT) -> list[str]:
        """Return a message for each setting outside the limits that the connected devices reported."""
        return []

    def list_scan_warnings(self, rig: RigT, protocol: ProtocolT) -> list[str]:
        """Return warnings about starting `protocol` in the rig's present state."""
        return []

    @abstractmethod
    def list_rig_warnings(self, rig: RigT) -> list[str]:
        """Return warnings about the rig's configuration and state, for `tomoscope doctor`."""
