"""The accuracy of seeded tumour studies, from camera frames to the group comparison.

    python benchmarks/study.py --studies 20

Each study has two groups with a baseline and a scan at 1 h. One animal is also scanned at 24 and 48 h, for its
half-life and for the ROI that follows it, and another is scanned again without dye.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

import tomoscope
from tomoscope.workflows.rois import DEFAULT_ROIS, load_scan_rois
from tomoscope.workflows.study.demonstration import (
    HALF_LIFE_H,
    MEDIAN_TUMOUR_PMOL,
    TIMEPOINTS,
    draw_tumour_roi,
    sample_animals,
    simulate_scan,
)
from tomoscope.workflows.study.groups.comparisons import compare_groups
from tomoscope.workflows.study.measurement import StudyOptions, measure_study
from tomoscope.workflows.study.report import build_cohorts

TRUE_RATIO = MEDIAN_TUMOUR_PMOL["treated"] / MEDIAN_TUMOUR_PMOL["control"]


def score_study(directory: Path, seed: int, group_size: int, scores: dict[str, list[float]]) -> None:
    animals, other_scans = sample_animals(seed, group_size), []
    for animal in animals:
        for timepoint in TIMEPOINTS if animal is animals[0] else TIMEPOINTS[:2]:
            scan = simulate_scan(directory, animal, timepoint)
            if timepoint == TIMEPOINTS[1]:
                draw_tumour_roi(scan)
            else:
                other_scans.append(scan)
    for scan in other_scans:
        centre_mm = scan.header.truth["tumours"][0]["centre_xyz_mm"]
        (roi,) = load_scan_rois(scan, tomoscope.load_result(scan.path))
        scores["ROI offset (mm)"].append(float(np.linalg.norm(np.subtract(roi.centre_mm, centre_mm))))

    study = measure_study(directory, StudyOptions())
    for member in study.members:
        if not member.sample.is_baseline:
            actual_pmol, expected_pmol = (
                member.points[0].numbers[0].pmol,
                member.scan.header.truth["tumours"][0]["pmol"],
            )
            scores["tumour amount error (%)"].append(100 * ((actual_pmol or 0) / expected_pmol - 1))
    (cohort,) = build_cohorts(study, "pmol")
    half_life_h = cohort.kinetics[0].kinetics.half_life if cohort.kinetics else None
    scores["half-life error (%)"].append(100 * ((half_life_h or 0) / HALF_LIFE_H - 1))
    effect = next(row for row in compare_groups([cohort], "control") if row["timepoint"] == TIMEPOINTS[1])
    ratio_lower_bound, ratio_upper_bound = effect["ratio_low"] or np.nan, effect["ratio_high"] or np.nan
    scores["covered"].append(ratio_lower_bound <= TRUE_RATIO <= ratio_upper_bound)
    scores["detected"].append(ratio_upper_bound < 1)

    undosed_scan = simulate_scan(directory, animals[-1], TIMEPOINTS[2], has_dye=False)
    scores["no dye, tumour ROI (pmol)"].append(tomoscope.measure_rois(undosed_scan)[0].pmol)
    scores["no dye, whole body (pmol)"].append(tomoscope.measure_rois(undosed_scan, DEFAULT_ROIS)[0].pmol)
    unsubtracted_pmol = tomoscope.measure_rois(undosed_scan, DEFAULT_ROIS, subtract_baseline=False)[0].pmol
    scores["the same, not subtracted (pmol)"].append(unsubtracted_pmol)
    print(
        f"seed {seed}: ratio {effect['ratio'] or np.nan:.2f} ({ratio_lower_bound:.2f} to {ratio_upper_bound:.2f})",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=100)
    parser.add_argument("--group-size", type=int, default=5)
    parser.add_argument("--keep", type=Path, help="A new directory that keeps the scans")
    arguments = parser.parse_args()
    scores = defaultdict(list)
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.studies):
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = (arguments.keep or Path(temporary_directory)) / str(seed)
            score_study(directory, seed, arguments.group_size, scores)
    print(f"The 95% interval holds the true ratio in {sum(scores.pop('covered'))} of {arguments.studies} studies.")
    print(f"It excludes 1 in {sum(scores.pop('detected'))} of {arguments.studies}.")
    print(f"{'':34}{'count':>8}{'median':>10}{'median |x|':>12}{'90% |x|':>10}{'max |x|':>10}")
    for name, values in scores.items():
        median, percentile, maximum = np.percentile(np.abs(values), (50, 90, 100))
        print(f"{name:34}{len(values):8}{np.median(values):10.2f}{median:12.2f}{percentile:10.2f}{maximum:10.2f}")
    print(f"CPU time: {time.process_time():.0f} s")


if __name__ == "__main__":
    main()
