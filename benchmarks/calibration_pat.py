"""Calibrates seeded PAT rigs with hidden errors, and compares the fits with the simulator's truth.

    python benchmarks/calibration_pat.py [--rigs 3] [--first 0]

Elements are off by 0.2 mm in x and in y, 30 ns in delay and 20% in gain (standard deviations), time zero by up to 1 us,
5% are dead and 1% reversed. The bath is at 22 to 37 C. "Before" is the same scan with the profile's geometry and no
calibration. The perfect rig has no hidden errors, and scans the same phantom with other noise.
"""

import argparse
import os
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from tomoscope import open_scan, reconstruct
from tomoscope.calibration.pat.arrivals import compute_distances_mm
from tomoscope.core.instrument.profile import load_profile
from tomoscope.core.protocol import PatProtocol
from tomoscope.core.sample import Sample
from tomoscope.storage.calibrations import load_current_calibration
from tomoscope.workflows.calibrate import Unattended, run_routine, save, select_routines
from tomoscope.workflows.live import Session
from tomoscope.workflows.qc import run_qc

FIELD_MM = np.stack(np.meshgrid(*2 * [np.linspace(-12.8, 12.8, 9)]), -1).reshape(-1, 2)
ERROR_FIELDS = (
    "position_error_mm",
    "time_zero_error_us",
    "delay_error_us",
    "gain_error",
    "dead_elements",
    "reversed_elements",
)


def build_rig_profile(seed):
    profile, rng = load_profile("sim-pat-uncalibrated"), np.random.default_rng(seed)
    random_errors = {"time_zero_error_us": rng.uniform(-1, 1), "bath_c": round(rng.uniform(22, 37), 1)}
    phantom = ("vessels", "discs", "mouse")[seed % 3]
    simulation = profile.simulation.copy_with(seed=seed, rig_seed=seed, phantom=phantom, **random_errors)
    return profile.copy_with(name=f"rig {seed}", simulation=simulation)


def acquire_scan(session, name, frames=1):
    path = Path(os.environ["TOMOSCOPE_HOME"]) / f"{name}.zarr"
    session.run(PatProtocol(frames=frames), path)
    return open_scan(path)


def record_calibration_errors(session, metrics):
    truth, ring = session.simulator.get_ground_truth(), load_current_calibration(session.profile).ring
    gains, fitted_gains = np.array(truth["gains"]), np.array(ring.gains)
    is_live = gains != 0

    def compute_times_ns(positions_mm, delays_us, speed_m_s):
        return 1e3 * (1e3 * compute_distances_mm(FIELD_MM, np.array(positions_mm)) / speed_m_s + delays_us)[:, is_live]

    true_ns = compute_times_ns(truth["positions_mm"], truth["delays_us"], truth["sound_speed_m_s"])
    nominal_ns = compute_times_ns(session.profile.geometry.positions_mm, 0, truth["sound_speed_m_s"])
    fitted_ns = compute_times_ns(ring.positions_mm, ring.time_zero_us + np.array(ring.delays_us), ring.sound_speed_m_s)
    metrics["worst travel time over the field, ns", "before"].append(np.abs(nominal_ns - true_ns).max())
    metrics["worst travel time over the field, ns", "after"].append(np.abs(fitted_ns - true_ns).max())
    metrics["elements wrongly dead, live or reversed", "after"].append(np.sum(np.sign(fitted_gains) != np.sign(gains)))
    gain_ratios = fitted_gains[is_live] / gains[is_live]
    metrics["worst gain, %", "after"].append(100 * np.abs(gain_ratios / np.median(gain_ratios) - 1).max())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rigs", type=int, default=3)
    parser.add_argument("--first", type=int, default=0, help="the first rig's seed")
    arguments = parser.parse_args()
    metrics, qc_results = defaultdict(list), defaultdict(list)
    for seed in range(arguments.first, arguments.first + arguments.rigs):
        with tempfile.TemporaryDirectory() as os.environ["TOMOSCOPE_HOME"]:
            profile = build_rig_profile(seed)
            error_free_profile = profile.copy_with(
                name="perfect", simulation=profile.simulation.copy_with(**dict.fromkeys(ERROR_FIELDS, 0))
            )
            with Session(error_free_profile, realtime=False) as session:
                reference_image = reconstruct(acquire_scan(session, "perfect", 2), frame=1).image.ravel()
            with Session(profile, realtime=False) as session:
                for routine in select_routines(profile):
                    save(session, run_routine(session, routine.name, None, Unattended()))
                record_calibration_errors(session, metrics)
                scan = acquire_scan(session, "calibrated")
                for name, change in {"unchanged": {}, "laser 15% down": {"power_loss": 0.15}}.items():
                    with session.load_sample_temporarily(Sample(), **change):
                        qc_results[name].append(run_qc(session, Unattended()).passed)
            for condition in ("after", "before"):
                image = reconstruct(scan).image.ravel()
                metrics["correlation with the perfect rig's image", condition].append(
                    np.corrcoef(image, reference_image)[0, 1]
                )
                scan.header = scan.header.copy_with(calibration=None, geometry=profile.geometry)
    print(f"Over {arguments.rigs} rigs, as mean (lowest to highest):")
    for name in dict.fromkeys(name for name, _ in metrics):
        columns = ((condition, metrics.get((name, condition))) for condition in ("before", "after"))
        summaries = (
            f"{condition} {np.mean(values):.4g} ({min(values):.4g} to {max(values):.4g})"
            for condition, values in columns
            if values
        )
        print(f"  {name}: {'; '.join(summaries)}")
    print("QC passes: " + "; ".join(f"{name} {sum(runs)} of {len(runs)}" for name, runs in qc_results.items()))


if __name__ == "__main__":
    main()
