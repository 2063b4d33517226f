"""Calibrates seeded FMT rigs with hidden errors, and compares the fits with the simulator's truth.

    python benchmarks/calibration_fmt.py [--rigs 3] [--first 0] [--method map-pgan]

The axis is off by up to 1 mm and 1 degree, the scale by 3%, the laser spot by 1 mm each way, both gains by 20%, and
the bleed-through is up to half of the weakest tube's median Born ratio. "Before" is the same scan with the profile's
geometry and no calibration. The perfect rig has no hidden errors, and scans the same sample.
"""

import argparse
import os
import tempfile
from collections import defaultdict
from itertools import count
from pathlib import Path

import numpy as np

from tomoscope import open_scan, reconstruct
from tomoscope.analysis.fmt_metrics import score_image
from tomoscope.calibration.fmt.alignment import compute_axis_shift_mm
from tomoscope.core.fmt_simulation import SimulatedTarget
from tomoscope.core.instrument.geometry import CameraGeometry
from tomoscope.core.instrument.profile import load_profile
from tomoscope.core.protocol import FmtProtocol
from tomoscope.core.sample import Sample
from tomoscope.fmt.geometry.grid import VoxelGrid
from tomoscope.storage.calibrations import load_current_calibration
from tomoscope.workflows.calibrate import Unattended, run_routine, save, select_routines
from tomoscope.workflows.live import Session
from tomoscope.workflows.qc import run_qc

# The filter transmits 0.9 of the dye's light, and 2 pmol gives a median Born ratio of 5.8e-5.
MAX_BLEED_THROUGH = 2.6e-5
MM2_PER_PMOL = 0.001  # the simulator's dye
TUBE_MM3 = np.pi * 1.5**2 * 3
DEPTHS_MM, PMOLS = (5, 10, 15), (2, 20, 200)
SCAN_NUMBERS = count()


def build_rig_profile(seed):
    profile = load_profile("sim-fmt-uncalibrated")
    bleed = MAX_BLEED_THROUGH * np.random.default_rng(seed).random()
    errors = profile.simulation.camera_errors.copy_with(seed=seed, bleed_through=bleed)
    simulation = profile.simulation.copy_with(
        seed=seed, rig_seed=seed, camera_errors=errors, targets=f"case{seed % 3 + 1}"
    )
    return profile.copy_with(name=f"rig {seed}", simulation=simulation)


def remove_hidden_errors(profile):
    geometry = dict.fromkeys(("axis_mm", "tilt_deg", "scale", "spot_mm"), 0)
    simulation = profile.simulation.copy_with(geometry_errors=geometry, camera_errors={"em_gain": 0}, calibrated=True)
    return profile.copy_with(name="perfect", simulation=simulation)


def acquire_scan(session, protocol=None):
    path = Path(os.environ["TOMOSCOPE_HOME"]) / f"{next(SCAN_NUMBERS)}.zarr"
    session.run(protocol or FmtProtocol(), path, Sample(probe="ICG"))
    return open_scan(path)


def strip_calibration(scan, profile):
    scan.header = scan.header.copy_with(calibration=None, geometry=profile.geometry)
    return scan


def record_position_errors(scan, method, metrics, condition):
    """Record the distance to the reported targets (NaN if there is none), and to the image's centroids."""
    result, targets = reconstruct(scan, method), [SimulatedTarget(**fields) for fields in scan.header.truth["targets"]]
    reported_mm, true_mm = (np.array([target.centre_xyz_mm for target in group]) for group in (result.targets, targets))
    error = np.linalg.norm(true_mm[:, None] - reported_mm, axis=-1).min(1).mean() if len(reported_mm) else np.nan
    metrics["position of the targets, mm", condition].append(error)
    grid = VoxelGrid(result.origin_mm, result.spacing_mm[0], result.image.shape)
    metrics["position in the image, mm", condition].append(score_image(result.image, grid, targets).errors_mm.mean())


def record_calibration_errors(session, metrics):
    truth, nominal = session.simulator.get_ground_truth(), session.profile.geometry
    calibration = load_current_calibration(session.profile)
    true_geometry, devices = CameraGeometry(**truth["geometry"]), truth["devices"]
    nominal_axis = calibration.axis.copy_with(
        **{name: getattr(nominal, name) for name in ("pixel_mm", "axis_column", "base_row", "tilt_deg")}
    )
    gains = np.array([calibration.gain.interpolate_gain(setting) / setting for setting in (5, 30, 100, 300)])
    for condition, axis, spot, gain, bleed in (
        ("before", nominal_axis, nominal, 1, 0),
        ("after", calibration.axis, calibration.spot, gains, calibration.bleed.ratio),
    ):
        spot_error_mm = (
            spot.source_offset_mm - true_geometry.source_offset_mm,
            spot.source_height_mm - true_geometry.source_height_mm,
        )
        metrics["axis, mm", condition].append(abs(compute_axis_shift_mm(axis, true_geometry)))
        metrics["tilt, degrees", condition].append(abs(axis.tilt_deg - true_geometry.tilt_deg))
        metrics["scale, %", condition].append(100 * abs(axis.pixel_mm / true_geometry.pixel_mm - 1))
        metrics["laser spot, mm", condition].append(np.hypot(*spot_error_mm))
        metrics["EM gain, %", condition].append(100 * np.abs(gain / devices["em_gain_factor"] - 1).max())
        metrics["bleed-through, Born ratio", condition].append(abs(bleed - devices["bleed_through"] / 0.9))
    conversion = calibration.gain.electrons_per_count / devices["electrons_per_count"]
    metrics["conversion gain, %", "after"].append(100 * abs(conversion - 1))
    metrics["misclassified hot pixels", "after"].append(
        len({*calibration.dark.hot_pixels} ^ {*map(tuple, devices["hot_pixels"])})
    )


def record_amount_errors(session, seed, method, metrics):
    """Scan each amount at a depth that rotates with `seed`, with a random power, EM gain and exposure."""
    rng = np.random.default_rng([seed, 1])
    for pmol, depth_mm in zip(PMOLS, np.roll(DEPTHS_MM, seed), strict=True):
        azimuth = rng.uniform(0, 2 * np.pi)
        centre = ((15 - depth_mm) * np.cos(azimuth), (15 - depth_mm) * np.sin(azimuth), 7.5)
        tube = {"centre_xyz_mm": centre, "height_mm": 3, "yield_per_mm": pmol * MM2_PER_PMOL / TUBE_MM3}
        with session.load_sample_temporarily(Sample(), targets=[tube]):
            protocol = session.auto_exposure(FmtProtocol(power_mw=rng.choice([1, 2, 10])))
            for channel in ("excitation", "fluorescence"):
                auto_exposure, gain = getattr(protocol, channel), int(rng.choice([1, 10, 50, 300]))
                exposure_ms = np.clip(
                    auto_exposure.exposure_ms * auto_exposure.em_gain * rng.uniform(0.1, 1) / gain, 1, 3000
                )
                protocol = protocol.copy_with(**{channel: {"exposure_ms": round(exposure_ms, 1), "em_gain": gain}})
            scan = acquire_scan(session, protocol)
        error = 100 * abs(sum(target.pmol for target in reconstruct(scan, method).targets) / pmol - 1)
        metrics[f"picomoles at {depth_mm} mm deep, %", "after"].append(error)
        metrics[f"picomoles of {pmol} pmol, %", "after"].append(error)
        amount = sum(
            target.amount_mm2 for target in reconstruct(strip_calibration(scan, session.profile), method).targets
        )
        metrics[f"picomoles of {pmol} pmol, %", "before"].append(100 * abs(amount / MM2_PER_PMOL / pmol - 1))


def record_qc_results(session, seed, qc_results):
    shifted_axis_errors = session.profile.simulation.geometry_errors.copy_with(axis_moved_mm=0.5 * (-1) ** seed)
    changes = {
        "unchanged": {},
        "laser 15% down": {"power_loss": 0.15},
        "axis moved 0.5 mm": {"geometry_errors": shifted_axis_errors},
    }
    for name, change in changes.items():
        with session.load_sample_temporarily(Sample(), **change):
            qc_results[name].append(run_qc(session, Unattended()).passed)


def format_errors(values):
    missing_count = np.isnan(values).sum()
    return f"{np.nanmean(values):.3g} ({np.nanmax(values):.3g})" + (
        f", and no target in {missing_count}" if missing_count else ""
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rigs", type=int, default=3)
    parser.add_argument("--first", type=int, default=0, help="the first rig's seed")
    parser.add_argument("--method", default="map-pgan")
    arguments = parser.parse_args()
    metrics, qc_results = defaultdict(list), defaultdict(list)
    for seed in range(arguments.first, arguments.first + arguments.rigs):
        with tempfile.TemporaryDirectory() as os.environ["TOMOSCOPE_HOME"]:
            profile = build_rig_profile(seed)
            with Session(profile, realtime=False) as session:
                for routine in select_routines(profile):
                    save(session, run_routine(session, routine.name, None, Unattended()))
                record_calibration_errors(session, metrics)
                scan = acquire_scan(session)
                record_position_errors(scan, arguments.method, metrics, "after")
                record_position_errors(strip_calibration(scan, profile), arguments.method, metrics, "before")
                record_amount_errors(session, seed, arguments.method, metrics)
                record_qc_results(session, seed, qc_results)
            with Session(remove_hidden_errors(profile), realtime=False) as session:
                record_position_errors(acquire_scan(session), arguments.method, metrics, "perfect rig")
    print(f"Errors over {arguments.rigs} rigs, as mean (worst):")
    for name in sorted({name for name, _ in metrics}, key=str.lower):
        columns = ((condition, metrics.get((name, condition))) for condition in ("before", "after", "perfect rig"))
        print(
            f"  {name}: " + "; ".join(f"{condition} {format_errors(values)}" for condition, values in columns if values)
        )
    print("QC passes: " + "; ".join(f"{name} {sum(runs)} of {len(runs)}" for name, runs in qc_results.items()))


if __name__ == "__main__":
    main()
