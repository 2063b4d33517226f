"""Count the seeded disc phantoms in which PA-GAN at 32 elements preserves every strong disc and adds no feature."""

import argparse

import numpy as np

import tomoscope
from tomoscope.analysis.pat_metrics import count_disc_errors
from tomoscope.core.pat_simulation import PatSimulation
from tomoscope.simulator.pat_scan import SimulatedScan


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--weights")
    arguments = parser.parse_args()

    error_counts = []
    for seed in range(arguments.seed, arguments.seed + arguments.count):
        scan = SimulatedScan(PatSimulation(phantom="discs", seed=seed))
        full_result, sparse_result = (
            tomoscope.reconstruct(scan),
            tomoscope.reconstruct(scan, "pa-gan", 32, weights=arguments.weights),
        )
        error_counts.append(
            count_disc_errors(
                sparse_result.image,
                full_result.image,
                full_result.axes_mm()[0],
                [disc[:3] for disc in scan.scene.phantom.discs],
            )
        )
    has_amplitude_error, has_false_feature = np.array(error_counts).T > 0
    print(f"correct in {np.sum(~has_amplitude_error & ~has_false_feature)} of {len(error_counts)}")
    for name, has_failed in (
        ("a disc's RMS error exceeds 10%", has_amplitude_error),
        ("a false feature appears", has_false_feature),
    ):
        print(f"{name}: seeds {(arguments.seed + np.flatnonzero(has_failed)).tolist()}")


if __name__ == "__main__":
    main()
