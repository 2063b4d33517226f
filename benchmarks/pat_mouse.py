"""Respiratory gating, and a stack that is killed, resumed, unmixed and exported, on the profile sim-pat-mouse.

python benchmarks/pat_mouse.py [--elements 512] [--repeats 20] [--slices 40] [--pixels 256]
"""

import argparse
import multiprocessing
import os
import signal
import tempfile
import tracemalloc
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import nibabel
import numpy as np
from scipy import ndimage

import tomoscope
from tomoscope.analysis.pat_metrics import compute_psnr
from tomoscope.core.instrument.profile import load_profile
from tomoscope.workflows.live import Listener
from tomoscope.workflows.reconstruct import unmix_and_store

SPHERE_MM = (3.0, -2.0, 20.3, 3.0)  # x, y, z and diameter
SLICE_STEP_MM = 0.5


def build_profile(element_count, **simulation):
    """Return sim-pat-mouse with `element_count` of its 512 elements, and with changes to its simulation."""
    profile = load_profile("sim-pat-mouse")
    geometry = profile.geometry.copy_with(positions_mm=profile.geometry.positions_mm[:: 512 // element_count])
    return profile.copy_with(geometry=geometry, simulation=profile.simulation.copy_with(**simulation))


@dataclass
class GatingScores:
    """PSNR in dB against a noise-free motionless mouse."""

    retained_count: int
    gated_db: float
    motionless_db: float  # a motionless mouse, from `retained_count` pulses
    average_db: float


def score_gating(directory, element_count, repeat_count, pixels, **simulation):
    scan_numbers = count()

    def acquire_scan(repeats, **changes):
        path = directory / f"{next(scan_numbers)}.zarr"
        profile = build_profile(element_count, **simulation | changes)
        tomoscope.acquire(profile, path, wavelengths_nm=[800], repeats=repeats, method="none")
        return tomoscope.open_scan(path)

    options = {"method": "ubp", "pixels": pixels, "sound_speed_m_s": 1500}
    reference = tomoscope.reconstruct(acquire_scan(1, breathing_mm=0, noise_counts=0), **options).image
    breathing_scan = acquire_scan(repeat_count)
    gated = tomoscope.reconstruct(breathing_scan, **options)
    (retained_count,) = gated.options["averaged_pulses"]
    motionless = tomoscope.reconstruct(acquire_scan(retained_count, breathing_mm=0), gating=False, **options)
    average = tomoscope.reconstruct(breathing_scan, gating=False, **options)
    return GatingScores(
        retained_count, *(compute_psnr(result.image, reference) for result in (gated, motionless, average))
    )


def acquire_stack_until_killed(path, element_count, slice_count, frame_count):
    """Acquire a stack through the sphere, and kill this process after `frame_count` frames."""
    frame_numbers = count(1)

    def kill_process_at_frame(_frame):
        if next(frame_numbers) == frame_count:
            os.kill(os.getpid(), signal.SIGKILL)

    profile = build_profile(element_count, phantom="spheres", spheres_mm=[SPHERE_MM])
    heights_mm = (20 + SLICE_STEP_MM * (np.arange(slice_count) - slice_count // 2)).tolist()
    listener = Listener(frame=kill_process_at_frame)
    tomoscope.acquire(profile, path, heights_mm=heights_mm, repeats=1, method="none", listener=listener)


def acquire_interrupted_stack(path, element_count, slice_count):
    """Acquire a stack in another process, which is killed half way, and resume it in this one."""
    arguments = path, element_count, slice_count, slice_count // 2
    process = multiprocessing.get_context("spawn").Process(target=acquire_stack_until_killed, args=arguments)
    process.start()
    process.join()
    assert tomoscope.open_scan(path).frame_count == slice_count // 2
    tomoscope.acquire(output=path, resume=True, method="none")


def locate_sphere_mm(nifti_path):
    """Return the (x, y, z) centroid of the part of a NIfTI volume that is above 40% of its smoothed peak."""
    image = nibabel.load(nifti_path)
    volume = ndimage.gaussian_filter(image.get_fdata(), 0.3 / np.array(image.header.get_zooms()))
    centroid = ndimage.center_of_mass(np.maximum(volume - 0.4 * volume.max(), 0))
    return nibabel.affines.apply_affine(image.affine, centroid)


def measure_working_memory_mb(scan, **options):
    """Return the peak memory that `reconstruct` allocates beyond its result."""
    tracemalloc.start()
    try:
        result = tomoscope.reconstruct(scan, **options)
        return (tracemalloc.get_traced_memory()[1] - result.image.nbytes) / 2**20
    finally:
        tracemalloc.stop()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in {"elements": 512, "repeats": 20, "slices": 40, "pixels": 256}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        scores = score_gating(directory, arguments.elements, arguments.repeats, arguments.pixels)
        print(f"Gating kept {scores.retained_count} of {arguments.repeats} pulses: PSNR {scores.gated_db:.1f} dB")
        print(f"Motionless, equal count: {scores.motionless_db:.1f} dB. Ungated average: {scores.average_db:.1f} dB")

        for slice_count in (max(arguments.slices // 4, 2), arguments.slices):
            path = directory / f"stack-{slice_count}.zarr"
            acquire_interrupted_stack(path, arguments.elements, slice_count)
            tomoscope.reconstruct(scan := tomoscope.open_scan(path), pixels=arguments.pixels)  # fills the caches
            memory_mb = measure_working_memory_mb(scan, pixels=arguments.pixels)
            print(f"{slice_count} slices: {memory_mb:.1f} MB beyond the result")
        total_haemoglobin = unmix_and_store(path, pixels=arguments.pixels)["HbT"]
        tomoscope.export_scan(path, directory / "total.nii", result=total_haemoglobin.stored.name)
        error_mm = np.linalg.norm(locate_sphere_mm(directory / "total.nii") - SPHERE_MM[:3])
        print(f"The sphere's total haemoglobin is {error_mm:.3f} mm from its true position in nibabel")


if __name__ == "__main__":
    main()
