"""Kills an acquiring process at random times, against `tomoscope simulate` in another process.

    python benchmarks/kills.py [--kills 20]

Half of the kills interrupt an FMT series of two heights and two dyes, and half a PAT series of slices with repeats.
Each new process resumes the previous one's scan, whose frames must stay in the protocol's order.
After each kill, every acknowledged frame must read back unchanged, and the simulator's emission log must show the
laser off within 1 s. The lasers emit until they receive an off command, so only the watchdog can achieve that.
"""

import argparse
import itertools
import json
import random
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import yaml

from tomoscope.core.paths.bundled import get_bundled_directory
from tomoscope.storage.store.reader import StoredScan

CLIENT_SCRIPT = """
import json, os, sys, zlib
from tomoscope.workflows.live import Listener, Session

def write_message(*fields):
    os.write(1, json.dumps(fields).encode() + b"\\n")

profile, path = sys.argv[1:]
listener = Listener(
    started=lambda *_: write_message("started"),
    frame=lambda frame: write_message(frame.channel, frame.record.time_s, zlib.crc32(frame.data.tobytes())),
)
with Session(profile) as session:
    if os.path.exists(path):
        session.resume(path, listener)
    else:
        session.run(session.profile.protocol, path, listener=listener)
"""


def build_profile_fields(modality: str) -> dict:
    """Return a fast rig, so that most kills occur during an exposure or a write."""
    fields = yaml.safe_load((get_bundled_directory("drivers") / f"sim-{modality}.yaml").read_text())
    linear_stage = {"port": "any", "limits_mm": [0, 20], "speed_mm_s": 100}
    if modality == "fmt":
        fields["stage"]["speed_deg_s"] = 3600
        fields["camera"] |= {"binning": 4, "gain_settle_s": 0}  # the gain stays at 1
        fields["geometry"] |= {"pixel_mm": 0.32, "axis_column": 63.5, "base_row": 87}
        exposures = {"excitation": {"exposure_ms": 300}, "fluorescence": {"exposure_ms": 300}}
        return fields | {
            "power_mw": 0.1,
            "linear_stage": {"driver": "smc100", **linear_stage},
            "dyes": {"ICG": {}, "Cy5": {"laser": {"driver": "obis", "port": "any"}}},
            "protocol": {"frames": 1000, "darks": 1, "heights_mm": [6, 9], "dyes": ["ICG", "Cy5"], **exposures},
        }
    fields["ring"]["rate_hz"] = 25
    return fields | {
        "laser": {"driver": "cobolt", "port": "any"},
        "linear_stage": {"driver": "zaber", "microstep_um": 0.1, **linear_stage},
        "protocol": {"frames": 1000, "projections": 128, "heights_mm": [0, 0.5], "repeats": 40},
    }


@contextmanager
def start_simulator(fields: dict, directory: Path) -> Iterator[Path]:
    """Run `tomoscope simulate`, and yield the path of the profile for its clients."""
    source_path, profile_path = directory / "rig.yaml", directory / "served.yaml"
    source_path.write_text(yaml.safe_dump(fields))
    command = ["simulate", "--profile", source_path, "--output", profile_path, "--log", directory / "emission.jsonl"]
    server = subprocess.Popen([sys.executable, "-m", "tomoscope", *command], stdout=subprocess.DEVNULL)
    try:
        while not profile_path.exists():
            assert server.poll() is None, "the simulator did not start"
            time.sleep(0.05)
        yield profile_path
    finally:
        server.terminate()
        server.wait()


def read_laser_log(directory: Path) -> list[dict]:
    complete_lines = (directory / "emission.jsonl").read_text().split("\n")[:-1]
    return [entry for entry in map(json.loads, complete_lines) if entry["light"].endswith("laser")]


@dataclass
class KillResult:
    acknowledged_count: int
    lost_count: int
    was_laser_on: bool
    off_delay_s: float


def count_lost_frames(scan: StoredScan, acknowledgements: list[bytes]) -> int:
    """Count the acknowledged frames that are missing from `scan`, or whose checksum differs."""
    indices = {
        (channel, record.time_s): index
        for channel in scan.channels
        for index, record in enumerate(scan.records(channel))
    }
    lost_count = 0
    for channel, time_s, checksum in map(json.loads, acknowledgements):
        index = indices.get((channel, time_s))
        lost_count += index is None or zlib.crc32(scan.read(channel, index).tobytes()) != checksum
    return lost_count


def kill_client(profile_path: Path, scan_path: Path, delay_s: float, min_frame_count: int = 0) -> KillResult:
    """Start a client, and kill it `delay_s` after it has acknowledged `min_frame_count` frames."""
    client = subprocess.Popen(
        [sys.executable, "-c", CLIENT_SCRIPT, profile_path, scan_path], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    first_lines = [client.stdout.readline() for _ in range(1 + min_frame_count)]
    assert all(first_lines), client.communicate()[1].decode()
    time.sleep(delay_s)
    assert client.poll() is None, client.communicate()[1].decode()
    killed_at = time.time()
    client.kill()
    acknowledgements = first_lines[1:] + client.stdout.readlines()
    client.communicate()  # returns once the watchdog, which inherits standard error, has exited too

    log = read_laser_log(profile_path.parent)
    later_times = [entry["time"] for entry in log if entry["time"] >= killed_at]
    is_still_on = any({entry["light"]: entry["on"] for entry in log}.values())
    off_delay_s = later_times[-1] - killed_at if later_times else 0.0
    scan = StoredScan(scan_path)
    assert scan.outcome == "interrupted"
    return KillResult(
        acknowledged_count=len(acknowledgements),
        lost_count=count_lost_frames(scan, acknowledgements),
        was_laser_on=bool(later_times) or is_still_on,
        off_delay_s=float("inf") if is_still_on else off_delay_s,
    )


def run_kill_series(
    modality: str,
    kill_count: int,
    rng: random.Random,
    directory: Path,
    max_delay_s: float = 2.5,
    min_frame_count: int = 0,
) -> list[KillResult]:
    scan_path = directory / "scan.zarr"
    with start_simulator(build_profile_fields(modality), directory) as profile_path:
        results = [
            kill_client(profile_path, scan_path, rng.uniform(0, max_delay_s), min_frame_count)
            for _ in range(kill_count)
        ]
    scan = StoredScan(scan_path)
    assert not scan.verify_checksums()
    stored_count = sum(len(scan.records(channel)) for channel in scan.channels)
    assert stored_count >= sum(result.acknowledged_count for result in results)
    assert_protocol_order(scan)
    return results


def assert_protocol_order(scan: StoredScan) -> None:
    """Every data frame must have the height, repeat and dye of its event."""
    protocol = scan.header.protocol
    for channel in protocol.channels:
        for record, position in zip(scan.records(channel), itertools.cycle(protocol.positions)):
            assert (record.height_mm, record.repeat, record.dye) == (position.height_mm, position.repeat, position.dye)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=20)
    total_count = parser.parse_args().kills
    rng, results = random.Random(0), []
    for modality, kill_count in (("fmt", total_count - total_count // 2), ("pat", total_count // 2)):
        with tempfile.TemporaryDirectory() as directory:
            results += run_kill_series(modality, kill_count, rng, Path(directory))
    delays_ms = sorted(1000 * result.off_delay_s for result in results if result.was_laser_on) or [0.0]
    lost_count = sum(result.lost_count for result in results)
    acknowledged_count = sum(result.acknowledged_count for result in results)
    print(f"{len(results)} kills: {lost_count} of {acknowledged_count} acknowledged frames lost")
    print(f"The laser was on at {sum(result.was_laser_on for result in results)} of them")
    print(f"It was off after {delays_ms[len(delays_ms) // 2]:.0f} ms (median), and {delays_ms[-1]:.0f} ms at worst")
    raise SystemExit(bool(lost_count or delays_ms[-1] > 1000))


if __name__ == "__main__":
    main()
