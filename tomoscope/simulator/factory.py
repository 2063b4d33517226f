"""Selects the connections for a profile: real hardware, a simulator in this process, or a served simulator."""

from tomoscope.core.instrument.profile import FmtProfile, Profile
from tomoscope.drivers.clock import Clock, VirtualClock
from tomoscope.drivers.connections import Connections
from tomoscope.simulator.fmt.rig import FmtSimulator
from tomoscope.simulator.pat.rig import PatSimulator
from tomoscope.simulator.remote.client import RemoteSimulator


def create_connections(profile: Profile, realtime: bool = False) -> Connections:
    """A simulator in this process runs on virtual time, unless `realtime` is set."""
    if profile.simulation is None:
        return Connections()
    if profile.simulation.server_port:
        return RemoteSimulator(profile.simulation.server_port)
    return create_simulator(profile, Clock() if realtime else VirtualClock())


def create_simulator(profile: Profile, clock: Clock) -> FmtSimulator | PatSimulator:
    return FmtSimulator(profile, clock) if isinstance(profile, FmtProfile) else PatSimulator(profile, clock)
