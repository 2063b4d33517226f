"""FMT from camera frames in memory to the volume, and the operator's build, against redbirdpy in the same run."""

import argparse
import json
import os
import resource
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

import tomoscope
from tomoscope.core.instrument.profile import load_profile
from tomoscope.fmt.forward.body import Optics
from tomoscope.fmt.forward.cylinder import Cylinder
from tomoscope.fmt.forward.phantoms import build_paper_optodes
from tomoscope.fmt.inverse.operator import build_operator
from tomoscope.storage.importers.foreign_scan import ForeignChannel, ForeignScan
from tomoscope.workflows.acquire.api import acquire


def measure_median_s(function, repeat_count):
    """Return the median duration of `function`, after one untimed warm-up call."""
    durations_s = []
    for _ in range(repeat_count + 1):
        start_s = time.perf_counter()
        function()
        durations_s.append(time.perf_counter() - start_s)
    return float(np.median(durations_s[1:]))


def load_into_memory(scan):
    def load_frames(channel):
        records = list(scan.records(channel))
        frames = [scan.read(channel, index) for index in range(len(records))]
        return ForeignChannel(len(records), records.__getitem__, frames.__getitem__)

    return ForeignScan(scan.path, scan.header, {channel: load_frames(channel) for channel in scan.channels})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", help="an interpreter with redbirdpy")
    peer_python = parser.parse_args().peer_python

    pairs, profile = build_paper_optodes(3), load_profile("sim-fmt")
    with tempfile.TemporaryDirectory() as temporary_directory:
        acquire(profile, path := Path(temporary_directory, "scan.zarr"), method="none")
        scan = load_into_memory(tomoscope.open_scan(path))
        timings = {
            "solve_s": measure_median_s(lambda: tomoscope.reconstruct(scan, "map-pgan"), 30),
            "operator_s": measure_median_s(lambda: build_operator(Cylinder(30, 15, Optics(0.002, 1, 1.37)), *pairs), 3),
        }
        print(f"frames to volume {1e3 * timings['solve_s']:.1f} ms; operator {1e3 * timings['operator_s']:.0f} ms")
        print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB")
        if peer_python:
            np.save(pairs_path := Path(temporary_directory, "pairs.npy"), np.hstack(pairs).round(6))
            Path(temporary_directory, "iso2mesh-tools").mkdir()  # without it in HOME, iso2mesh downloads its meshers
            environment = os.environ | {"HOME": temporary_directory}
            command = [peer_python, Path(__file__).with_name("peers") / "redbird_cylinder.py", pairs_path]
            peer_report = json.loads(
                subprocess.run(command, check=True, stdout=subprocess.PIPE, env=environment).stdout.splitlines()[-1]
            )
            for name, label in (("solve_s", "Tikhonov solve"), ("operator_s", "forward solves and Jacobian")):
                time_ratio = timings[name] / peer_report[name]
                print(
                    f"redbirdpy's {label} ({peer_report['nodes']} nodes): {peer_report[name]:.3f} s; "
                    f"tomoscope takes {time_ratio:.3f} of it"
                )


if __name__ == "__main__":
    main()
