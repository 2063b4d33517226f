"""Serve a simulated rig from this process, for tomoscope or any other client in another."""

import json
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import yaml

from tomoscope.core.errors import InputError
from tomoscope.core.instrument.profile import Profile
from tomoscope.core.instrument.simulation import Fault
from tomoscope.simulator.remote.server import SimulatorServer
from tomoscope.storage.files import format_error, replace_synced

_FILE_HEADER = "# Written by `tomoscope simulate`. It works while that command runs.\n"


@contextmanager
def serve_simulator(
    profile: Profile,
    faults: Iterable[Fault],
    output: Path,
    log: Path | None,
    on_switch: Callable[[str, bool], None],
    sockets: bool,
) -> Iterator[Profile]:
    """Serve the rig, write its clients' profile to `output`, and append each light switch to `log` as a JSON line.

    A real rig's profile is served as a simulated rig with the same devices.
    """
    if output.exists() and not (output.is_file() and output.read_bytes().startswith(_FILE_HEADER.encode())):
        raise InputError(f"{output} already exists, and is not from an earlier `simulate`: choose another name.")
    with ExitStack() as stack:
        server = stack.enter_context(
            SimulatorServer(profile if profile.simulated else profile.copy_with(simulation={}), sockets)
        )
        server.simulator.inject_faults(faults)
        fields = server.profile.model_dump(mode="json", exclude={"source"}, exclude_none=True)
        fields["sample"] = profile.sample.model_dump(mode="json", exclude_unset=True)
        try:
            log_file = log and stack.enter_context(log.open("a", buffering=1))

            def record_switch(name: str, on: bool) -> None:
                if log_file:
                    log_file.write(json.dumps({"time": time.time(), "light": name, "on": on}) + "\n")
                on_switch(name, on)

            for lamp in server.simulator.lights.values():
                lamp.observer = record_switch
            replace_synced(
                output, (_FILE_HEADER + yaml.safe_dump(fields, sort_keys=False, default_flow_style=None)).encode()
            )
        except OSError as error:
            failed_path = log if error.filename == str(log) else output
            raise InputError(f"{failed_path} cannot be written: {format_error(error)}.") from None
        stack.callback(output.unlink, missing_ok=True)
        yield server.profile
