"""The end-to-end gain of each hand-written PAT optimisation over its reference implementation, in interleaved runs.

An optimisation is retained if the reference implementation is at least 15% slower in some case.
"""

import argparse
import time
from contextlib import ExitStack
from functools import partial
from types import FunctionType
from unittest.mock import patch

import numpy as np
from llvmlite.binding import get_host_cpu_features
from numba import njit

import tomoscope
from tomoscope.core.pat_simulation import PatSimulation
from tomoscope.pat.backends import cpu_kernels, threads
from tomoscope.pat.backends.simd import TRACE_GROUP_SIZE
from tomoscope.pat.sparse_view import kriging
from tomoscope.simulator.pat_scan import SimulatedScan

CASES = {
    "ubp 512": {"method": "ubp"},
    "pa-gan 32": {"method": "pa-gan", "projections": 32},
    "pa-gan 128": {"method": "pa-gan", "projections": 128},
}


@njit(fastmath=True, inline="always")
def gather_pixel_scalar(image, traces, indices, lanes, pixel):
    for lane in range(len(lanes)):
        total = np.float32(0)
        for row in range(TRACE_GROUP_SIZE):
            total += traces.flat[indices[row, pixel] * len(lanes) + lane]
        image[pixel, lane] += total


@njit(fastmath=True, inline="always")
def scatter_pixel_scalar(image, traces, indices, lanes, pixel):
    for row in range(TRACE_GROUP_SIZE):
        for lane in range(len(lanes)):
            traces.flat[indices[row, pixel] * len(lanes) + lane] += image[pixel, lane]


@njit(inline="always")
def skip_tile(image, traces, indices, max_window_start, pixel):
    return False


def recompile_kernel(kernel, **replacements):
    """Return `kernel` compiled with some of its global names replaced."""
    function = kernel.py_func
    function_copy = FunctionType(function.__code__, function.__globals__ | replacements)
    return njit(fastmath=True, nogil=True, error_model="numpy")(function_copy)


def build_variants():
    """Return, for each optimisation, the (module, name, replacement) patches that substitute its reference version."""
    scalar_gather = recompile_kernel(
        cpu_kernels.gather_samples, gather_pixel=gather_pixel_scalar, gather_tile=skip_tile
    )
    scalar_scatter = recompile_kernel(cpu_kernels.scatter_pixels, scatter_pixel=scatter_pixel_scalar)
    variants = {
        "baseline": [],
        "OpenMP team": [(threads, "_load_gomp_parallel", lambda: None)],
        "vector intrinsics": [
            (cpu_kernels, "gather_samples", scalar_gather),
            (cpu_kernels, "scatter_pixels", scalar_scatter),
        ],
        "Gaussian elimination": [(kriging, "solve_by_elimination", kriging.solve_by_cholesky)],
    }
    if get_host_cpu_features().get("avx512f"):
        gather_without_tiles = recompile_kernel(cpu_kernels.gather_samples, gather_tile=skip_tile)
        variants["AVX-512 permute"] = [(cpu_kernels, "gather_samples", gather_without_tiles)]
    else:
        print("AVX-512 permute: not measured, because this CPU lacks AVX-512")
    return variants


def time_variant(reconstruct_case, patches):
    """Return the duration in seconds and the image of one reconstruction with `patches` applied."""
    with ExitStack() as stack:
        for module, name, replacement in patches:
            stack.enter_context(patch.object(module, name, replacement))
        start_s = time.perf_counter()
        image = reconstruct_case().image
        return time.perf_counter() - start_s, image


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=15)
    arguments = parser.parse_args()

    scan = SimulatedScan(PatSimulation(phantom="mouse"), samples=2030)
    variants = build_variants()
    for case_name, options in CASES.items():
        reconstruct_case = partial(tomoscope.reconstruct, scan, device="cpu", sound_speed_m_s=1500, **options)
        images = {name: time_variant(reconstruct_case, patches)[1] for name, patches in variants.items()}  # warm-up
        durations_s = {name: [] for name in variants}
        for _ in range(arguments.repeats):
            for name, patches in variants.items():
                durations_s[name].append(time_variant(reconstruct_case, patches)[0])
        baseline_s = np.median(durations_s.pop("baseline"))
        print(f"{case_name}: {1e3 * baseline_s:.1f} ms")
        for name, samples_s in durations_s.items():
            slowdown = np.median(samples_s) / baseline_s - 1
            difference = np.abs(images[name] - images["baseline"]).max() / np.abs(images["baseline"]).max()
            print(f"  without {name:21} {slowdown:+5.0%}  (relative image difference {difference:.0e})")


if __name__ == "__main__":
    main()
