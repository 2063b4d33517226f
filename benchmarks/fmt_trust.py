"""How often FMT's 95% position intervals contain the true position, and how often a sample without dye shows a target.

`frames` are whole scans of the simulated rig, from its camera frames. `tables` are readings of random cylinders and
layouts, with the noise, wrong optics and gain errors of training, from seeds that training does not use.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import tomoscope
from tomoscope.reconstruction.fmt.compact_targets import estimate_targets
from tomoscope.reconstruction.fmt.networks import load_network
from tomoscope.training.fmt.rigs import BodyDistribution, RigSampler
from tomoscope.workflows.acquire.api import acquire


def reconstruct_frames(count, has_dye, **simulation):
    """Yield the true centres and the reported targets of `count` simulated scans."""
    for seed in range(10_000, 10_000 + count):
        settings = {"seed": seed, "targets": "random" if has_dye else "none", **simulation}
        with tempfile.TemporaryDirectory() as directory:
            acquire("sim-fmt", path := Path(directory, "scan.zarr"), method="none", simulation=settings)
            scan = tomoscope.open_scan(path)
            true_centres_mm = [target["centre_xyz_mm"] for target in scan.header.truth["targets"]]
            yield true_centres_mm, tomoscope.reconstruct(scan).targets


def reconstruct_tables(count, has_dye):
    """Yield the true centres and the reported targets of `count` training examples."""
    rng, generator = np.random.default_rng([2**41, has_dye]), load_network(None, None).generator
    for index in range(count):
        if index % 10 == 0:
            rig = RigSampler(BodyDistribution(mice=0)).draw_rig(rng, projection_count=3)
        example = rig.draw_example(rng, int(rng.integers(1, 4)) * has_dye)
        true_centres_mm = [target.centre_xyz_mm for target in example.targets]
        yield true_centres_mm, estimate_targets(example.problem, generator, None).targets


def report_intervals(name, scans):
    is_covered, errors_mm = [], []
    for true_centres_mm, targets in scans:
        for centre_mm in true_centres_mm:
            offsets_mm = np.abs([np.subtract(target.centre_xyz_mm, centre_mm) for target in targets] or [[np.inf] * 3])
            nearest = np.linalg.norm(offsets_mm, axis=1).argmin()
            is_covered.append(offsets_mm[nearest] <= (targets[nearest].uncertainty_xyz_mm if targets else 0))
            errors_mm.append(min(np.linalg.norm(offsets_mm[nearest]), 3))
    print(
        f"{name}: intervals contain {np.mean(is_covered):.1%} of {np.size(is_covered)} coordinates, and all three of "
        f"{np.all(is_covered, 1).mean():.1%} of targets; mean error {np.mean(errors_mm):.2f} mm"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    count = parser.parse_args().count
    report_intervals("frames", reconstruct_frames(count, True))
    report_intervals("tables", reconstruct_tables(count, True))
    for name, scans in {
        "frames, no dye": reconstruct_frames(count, False),
        "frames, even background": reconstruct_frames(count // 4, False, background_per_mm=1e-5),
        "tables, lumpy background": reconstruct_tables(count, False),
    }.items():
        has_target = [bool(targets) for _, targets in scans]
        print(f"{name}: {sum(has_target)} of {len(has_target)} scans report a target")


if __name__ == "__main__":
    main()
