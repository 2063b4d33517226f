"""File locks that give one process exclusive use of a rig."""

import hashlib
import os
from contextlib import ExitStack

from filelock import FileLock, Timeout

from tomoscope.core.errors import ScanError
from tomoscope.core.instrument.devices import MicroManagerSettings, PluginSettings, SerialSettings, StreamSettings
from tomoscope.core.instrument.profile import Profile
from tomoscope.core.paths.home import get_home_directory


def _get_resource_key(settings: object) -> str | None:
    """Return a key that is equal for all settings that address one physical device."""
    match settings:
        case SerialSettings(port=port):
            return os.path.realpath(port) if port.startswith("/") else port.upper()
        case MicroManagerSettings():
            return f"{settings.config or settings.adapter} {settings.device}"
        case StreamSettings(port=tcp_port):
            return f"TCP port {tcp_port}"
        case PluginSettings(plugin=plugin):
            return plugin
    return None


def lock_devices(profile: Profile) -> ExitStack:
    """Lock each device, so that two profiles of one rig also exclude each other. Process exit releases the locks."""
    resource_keys = {_get_resource_key(settings) for settings in profile.devices.values()}
    if profile.simulation:
        resource_keys = {f"simulator {profile.simulation.server_port}"}
    with ExitStack() as locks:
        for key in sorted(filter(None, resource_keys)):
            path = get_home_directory() / "locks" / hashlib.sha256(key.encode()).hexdigest()[:16]
            try:
                locks.enter_context(FileLock(path, timeout=0, thread_local=False))
            except Timeout:
                raise ScanError(
                    f"The rig '{profile.name}' is in use by another tomoscope program or window: close that first.",
                    code="rig_in_use",
                ) from None
            except OSError as error:
                raise ScanError(f"The rig cannot be locked in {path.parent}: {error.strerror}.") from None
        return locks.pop_all()
