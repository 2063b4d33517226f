"""PAT from 512 x 2030 samples in memory to a 512 x 512 image, filtering included, against PATATO in the same run."""

import argparse
import resource
import subprocess
import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np

import tomoscope
from tomoscope.core.pat_simulation import PatSimulation
from tomoscope.pat.detector_array import build_paper_ring
from tomoscope.simulator.pat_scan import SimulatedScan

CASES = {
    "ubp, 512 elements": {"method": "ubp"},
    "ubp, 32 elements": {"method": "ubp", "projections": 32},
    "interpolate, 32 elements": {"method": "interpolate", "projections": 32},
    "pa-gan, 32 elements": {"method": "pa-gan", "projections": 32},
    "pa-gan, 128 elements": {"method": "pa-gan", "projections": 128},
    "pa-gan, 256 elements": {"method": "pa-gan", "projections": 256},
    "model-based, 32 elements": {"method": "model-based", "projections": 32},
    "ubp with autofocus": {"method": "ubp", "sound_speed_m_s": "auto"},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", help="an interpreter with patato")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--device", help="a torch device, such as cuda")
    arguments = parser.parse_args()

    scan = SimulatedScan(PatSimulation(phantom="mouse"), samples=2030)
    peer_s = None
    if arguments.peer_python:
        with tempfile.TemporaryDirectory() as temporary_directory:
            np.savez(
                path := Path(temporary_directory, "recording.npz"),
                traces=scan.sinogram[0],
                positions_mm=build_paper_ring(),
            )
            command = [arguments.peer_python, Path(__file__).with_name("peers") / "patato_backprojection.py", path]
            peer_s, peer_gb = map(float, subprocess.check_output(command).split()[-2:])
        print(f"{'PATATO, 512 elements':26} {1e3 * peer_s:6.1f} ms  peak memory {peer_gb:.2f} GB")
    durations_s = {}
    for name, options in CASES.items():
        reconstruct_case = partial(tomoscope.reconstruct, scan, device=arguments.device, **options)
        durations_s[name] = np.median(timeit.repeat(reconstruct_case, repeat=arguments.repeats + 1, number=1)[1:])
        speedup = f"  {peer_s / durations_s[name]:.1f} times as fast" if peer_s else ""
        print(f"{name:26} {1e3 * durations_s[name]:6.1f} ms{speedup}")
    autofocus_ratio = durations_s["ubp with autofocus"] / durations_s["ubp, 512 elements"]
    print(f"autofocus takes {autofocus_ratio - 1:.1f} back-projections")
    print(f"our peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB")


if __name__ == "__main__":
    main()
