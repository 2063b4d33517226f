"""Times acquisition and every method, by the command line and the API, at a typical input size and at 10x."""

import subprocess
import sys
import tempfile
import time
from contextlib import chdir

import tomoscope

PAT_COMMAND = "acquire --profile sim-pat --projections 32"
COMMANDS = {  # typical and 10x input size
    "--help": ("--help", None),
    "doctor": ("doctor", None),
    "acquire, FMT: 3 and 30 projections": tuple(
        f"acquire --projections {size} --output fmt{size}.zarr" for size in (3, 30)
    ),
    "acquire, mouse: 3 and 30 projections": tuple(
        f"acquire --profile sim-mouse --projections {size}" for size in (3, 30)
    ),
    "acquire, PAT: 10 and 100 frames": tuple(
        f"{PAT_COMMAND} --frames {size} --output pat{size}.zarr" for size in (10, 100)
    ),
    "reconstruct, FMT: 3 and 30 projections": tuple(
        f"reconstruct fmt{size}.zarr --yield-per-mm 0.001" for size in (3, 30)
    ),
    "info: 10 and 100 frames": ("info pat10.zarr", "info pat100.zarr"),
    "qc": ("qc", None),
    "evaluate fmt: 1 and 10 draws": ("evaluate fmt --count 1", "evaluate fmt --count 10"),
}


def measure_duration_s(function, *arguments, **options):
    start_s = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start_s


def run_command(command_line):
    subprocess.run([sys.executable, "-m", "tomoscope", *command_line.split()], check=True, capture_output=True)


def print_durations(name, durations_s):
    print(f"{name:48}", *(f"{duration_s:8.3f} s" for duration_s in durations_s), flush=True)


def measure_warm_duration_s(scan, method, **options):
    return min(measure_duration_s(tomoscope.reconstruct, scan, method, **options) for _ in range(3))


def main():
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        run_command("acquire"), run_command(PAT_COMMAND)  # numba compiles once after installation
        for name, command_lines in COMMANDS.items():
            print_durations(
                name, [measure_duration_s(run_command, command_line) for command_line in command_lines if command_line]
            )
        scans = [tomoscope.open_scan(f"fmt{size}.zarr") for size in (3, 30)]
        for method in ("map-pgan", "l2", "l1", "l0"):
            print_durations(
                f"API {method}: 3 and 30 projections", [measure_warm_duration_s(scan, method) for scan in scans]
            )
        scan = tomoscope.open_scan("pat10.zarr")
        for method in ("ubp", "interpolate", "pa-gan", "model-based"):
            print_durations(
                f"API {method}: 512 and 1620 pixels across",
                [measure_warm_duration_s(scan, method, pixels=size) for size in (512, 1620)],
            )


if __name__ == "__main__":
    main()
