"""The text report of `tomoscope doctor --exercise`, for attaching to a bug report."""

import platform
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from tomoscope import __version__
from tomoscope.drivers.transcript import Exchange
from tomoscope.storage.files import create_atomically

if TYPE_CHECKING:
    from tomoscope.workflows.acquire.doctor import Diagnosis


def write_exercise_report(path: Path, diagnosis: Diagnosis, exchanges: Iterable[Exchange]) -> None:
    profile = diagnosis.profile
    exchanges = sorted(exchanges, key=lambda exchange: exchange.time_s)
    sections = {
        "System": [f"tomoscope {__version__}, Python {platform.python_version()}, {platform.platform()}"],
        "Devices": [f"{name}: {device.identity}" for name, device in diagnosis.devices.items()],
        "Checks": [f"{'passed' if check.passed else 'FAILED'}  {check}" for check in diagnosis.checks],
        "Faults": list(diagnosis.faults),
        "Warnings": list(diagnosis.warnings),
        "Profile": [yaml.safe_dump(profile.model_dump(mode="json"), sort_keys=False, default_flow_style=None)],
    }
    for name, settings in profile.devices.items():
        if device_exchanges := [exchange for exchange in exchanges if exchange.device == name]:
            address = getattr(settings, "port", "Micro-Manager")
            sections[f"Exchanges with {name} ({address})"] = [*_format_exchanges(device_exchanges, exchanges[0].time_s)]
    text = "\n".join(f"== {title}\n" + "".join(f"{line}\n" for line in lines) for title, lines in sections.items())
    with create_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def _format_exchanges(exchanges: list[Exchange], origin_s: float) -> Iterator[str]:
    """Yield the time in seconds, the request and the reply. Identical consecutive exchanges take one line."""
    for (request, reply), group in groupby(exchanges, lambda exchange: (exchange.request, exchange.reply)):
        first_exchange, *repeats = group
        count_suffix = f"  ({len(repeats) + 1} times)" if repeats else ""
        yield f"{first_exchange.time_s - origin_s:9.3f}  {request!a} -> {reply!a}{count_suffix}"
