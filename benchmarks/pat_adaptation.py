"""Adapts the shipped PA-GAN to a simulated rig unlike its training, from unpaired scans, and scores unseen samples."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import tomoscope
from tomoscope.analysis.pat_metrics import compute_psnr
from tomoscope.core.pat_simulation import PatSimulation
from tomoscope.core.scan import FrameRecord
from tomoscope.pat.detector_array import build_circle_positions
from tomoscope.simulator.pat_scan import SimulatedScan
from tomoscope.storage.store.writer import ScanWriter
from tomoscope.training.recipe import load_recipe
from tomoscope.workflows.train import train

# The training set has radii of 30 to 60 mm, and bandwidths of 50 to 150% about 2 to 7.5 MHz.
POSITIONS_MM = build_circle_positions(np.linspace(0, 2 * np.pi, 384, endpoint=False), 20.0)
RIG = {"centre_mhz": 1.2, "bandwidth": 0.3, "noise_counts": 60}
OPTIONS = {"field_mm": 25.6, "band_mhz": (0.6, 2.5)}
PHANTOMS, ELEMENT_COUNTS = ("discs", "vessels", "mouse"), (16, 32, 64)


def simulate_scan(seed, element_stride=1):
    return SimulatedScan(
        PatSimulation(phantom=PHANTOMS[seed % 3], seed=seed, **RIG), POSITIONS_MM[::element_stride], samples=1200
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=1)
    parser.add_argument("--scans", type=int, default=30, help="full views; as many other samples are scanned sparsely")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as directory:
        for seed in range(2 * arguments.scans):
            scan = simulate_scan(seed, 1 if seed < arguments.scans else 12)
            with ScanWriter.create_scan(Path(directory, f"{seed:03}.zarr"), scan.header) as writer:
                writer.append_frame("sinogram", scan.sinogram, FrameRecord())
        settings = load_recipe("pa-gan-adapt").settings | OPTIONS
        adapted = train(
            "pa-gan-adapt", Path(directory, "run"), data=[directory], minutes=arguments.minutes, settings=settings
        )
        methods = {
            "interpolate": ("interpolate", None),
            "shipped": ("pa-gan", None),
            "adapted": ("pa-gan", adapted.weights),
        }
        scores = {name: [] for name in methods}
        for scan in map(simulate_scan, range(1000, 1009)):
            reference = tomoscope.reconstruct(scan, pixels=256, **OPTIONS).image
            for name, (method, weights) in methods.items():
                results = (
                    tomoscope.reconstruct(scan, method, count, weights=weights, pixels=256, **OPTIONS)
                    for count in ELEMENT_COUNTS
                )
                scores[name].append([compute_psnr(result.image, reference) for result in results])
    for name, values in scores.items():
        print(f"{name:12} PSNR at {ELEMENT_COUNTS} elements:", *(f"{value:.1f}" for value in np.mean(values, axis=0)))
    gain_db = np.mean(scores["adapted"]) - np.mean(scores["shipped"])
    print(f"adapting gains {gain_db:.2f} dB in {adapted.state.seconds / 60:.1f} minutes ({adapted.state.steps} steps)")


if __name__ == "__main__":
    main()
