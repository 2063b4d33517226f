"""Position and amount errors of the two tubes in simulated mice, from camera frames to reported targets.

    python benchmarks/mouse_accuracy.py [--mice 6] [--first-seed 100] [--projections 3 10] [--scans DIRECTORY]

Each seed is another mouse, with other organs and other tube positions. An undetected tube counts as 3 mm.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment

import tomoscope
from tomoscope.analysis.fmt_metrics import MISS_PENALTY_MM
from tomoscope.workflows.acquire.api import acquire


def open_or_acquire_scan(directory, seed, projection_count):
    path = directory / f"mouse{seed}-p{projection_count}.zarr"
    if not path.exists():
        simulation = {"seed": seed, "rig_seed": seed}
        acquire("sim-mouse", path, method="none", projections=projection_count, simulation=simulation)
    return tomoscope.open_scan(path)


def compute_metrics(scan, result):
    """Return each tube's position error and reported-to-true amount ratio, and the number of false targets."""
    tubes = scan.header.truth["targets"]
    reported_mm = np.reshape([target.centre_xyz_mm for target in result.targets], (-1, 3))
    distances_mm = np.linalg.norm(np.array([tube["centre_xyz_mm"] for tube in tubes])[:, None] - reported_mm, axis=2)
    errors_mm, amount_ratios = np.full(len(tubes), MISS_PENALTY_MM), np.zeros(len(tubes))
    for tube_index, target_index in zip(*linear_sum_assignment(distances_mm.clip(max=MISS_PENALTY_MM)), strict=True):
        if distances_mm[tube_index, target_index] < MISS_PENALTY_MM:
            tube = tubes[tube_index]
            true_amount_mm2 = tube["yield_per_mm"] * np.pi / 4 * tube["diameter_mm"] ** 2 * tube["height_mm"]
            errors_mm[tube_index] = distances_mm[tube_index, target_index]
            amount_ratios[tube_index] = result.targets[target_index].amount_mm2 / true_amount_mm2
    return errors_mm, amount_ratios, len(reported_mm) - np.count_nonzero(errors_mm < MISS_PENALTY_MM)


def format_summary(rows):
    errors_mm, amount_ratios, false_counts = (np.array(column) for column in zip(*rows, strict=True))
    return (
        f"error {errors_mm.mean():.2f} mm mean, {errors_mm.max():.2f} worst; of {errors_mm.size} tubes, "
        f"{(errors_mm <= 1).sum()} within 1 mm and {(errors_mm <= 0.6).sum()} within 0.6 mm; "
        f"median amount error {np.median(abs(amount_ratios - 1)):.0%}; "
        f"{false_counts.mean():.2f} false targets per mouse"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mice", type=int, default=6)
    parser.add_argument("--first-seed", type=int, default=100)
    parser.add_argument("--projections", type=int, nargs="+", default=[3, 10])
    parser.add_argument("--method")
    parser.add_argument("--weights", type=Path)
    parser.add_argument("--scans", type=Path, help="cache the scans in this directory")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary_directory:
        for projections in args.projections:
            rows, methods = [], set()
            for seed in range(args.first_seed, args.first_seed + args.mice):
                scan = open_or_acquire_scan(args.scans or Path(temporary_directory), seed, projections)
                result = tomoscope.reconstruct(scan, method=args.method, weights=args.weights)
                rows.append(compute_metrics(scan, result))
                methods.add(result.method)
            print(f"{projections} projections, {', '.join(sorted(methods))}: {format_summary(rows)}")


if __name__ == "__main__":
    main()
