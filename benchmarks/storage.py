"""Times the scan store: a 100 Hz stream, its peak rate beside tensorstore's, and opening short and long scans.

    python benchmarks/storage.py [--peer-python PYTHON] [--seconds 30] [--directory DIR]

The frames are noisy 512 x 2030 int16 sinograms. The stream models a digitiser with a one-second buffer: a frame
is dropped when the writer's lag exceeds that. Thirty seconds of it take about 4 GB in the directory.
"""

import argparse
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from tomoscope import open_scan
from tomoscope.core.scan import FrameRecord, ScanHeader
from tomoscope.storage.store.writer import ScanWriter

RATE_HZ, BUFFER_S, ROUND_COUNT = 100, 1.0, 3
HEADER = ScanHeader(modality="pat")


def measure_stream(path, frames, seconds):
    dropped_count, max_lag_s = 0, 0.0
    with ScanWriter.create_scan(path, HEADER) as writer:
        start_s = time.perf_counter()
        for point in range(round(seconds * RATE_HZ)):
            lag_s = time.perf_counter() - start_s - point / RATE_HZ
            max_lag_s = max(max_lag_s, lag_s)
            if lag_s > BUFFER_S:
                dropped_count += 1
                continue
            time.sleep(max(0, -lag_s))
            writer.append_frame(
                "sinogram", frames[point % len(frames)], FrameRecord(point=point, time_s=point / RATE_HZ)
            )
    stored_count = open_scan(path).frame_count
    print(f"{RATE_HZ} Hz for {seconds:g} s: {stored_count} stored, {dropped_count} dropped", end=", ")
    print(f"at most {1e3 * max_lag_s:.0f} ms behind")
    shutil.rmtree(path)


def measure_peak_rate(path, frames, seconds):
    with ScanWriter.create_scan(path, HEADER) as writer:
        frame_count, start_s = 0, time.perf_counter()
        while time.perf_counter() - start_s < seconds:
            writer.append_frame("sinogram", frames[frame_count % len(frames)], FrameRecord(point=frame_count))
            frame_count += 1
        rate = frame_count / (time.perf_counter() - start_s)
    shutil.rmtree(path)
    return rate


def measure_peer_rate(python, path, frames_path, seconds):
    script = Path(__file__).parent / "peers" / "tensorstore_rate.py"
    rate = float(subprocess.check_output([python, script, frames_path, path, str(seconds)]))
    shutil.rmtree(path)
    return rate


def measure_open_time(directory, frame):
    paths = {frame_count: directory / f"{frame_count}.zarr" for frame_count in (100, 10_000)}
    for frame_count, path in paths.items():
        with ScanWriter.create_scan(path, HEADER) as writer:
            for point in range(frame_count):
                writer.append_frame("sinogram", frame, FrameRecord(point=point))
    durations_ms = {frame_count: [] for frame_count in paths}
    for _ in range(200):
        for frame_count, path in paths.items():
            start_s = time.perf_counter()
            open_scan(path).read("sinogram", frame_count // 2)
            durations_ms[frame_count].append(1e3 * (time.perf_counter() - start_s))
    short_scan_ms, long_scan_ms = (statistics.median(durations) for durations in durations_ms.values())
    print(
        f"Open and read one small frame: {short_scan_ms:.2f} ms at 100 frames, "
        f"{long_scan_ms:.2f} ms at 10,000 ({long_scan_ms / short_scan_ms:.2f}x)"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer-python", help="an interpreter that has tensorstore")
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--directory", help="on the disk to test")
    arguments = parser.parse_args()
    frames = np.random.default_rng(0).normal(0, 60, (8, 1, 512, 2030)).astype(np.int16)
    with tempfile.TemporaryDirectory(dir=arguments.directory) as temporary_directory:
        directory, burst_s = Path(temporary_directory), arguments.seconds / 10
        measure_stream(directory / "stream.zarr", frames, arguments.seconds)
        np.save(directory / "frames.npy", frames)
        rates, peer_rates = [], []
        for _ in range(ROUND_COUNT):
            rates.append(measure_peak_rate(directory / "tomoscope.zarr", frames, burst_s))
            if arguments.peer_python:
                peer_rates.append(
                    measure_peer_rate(
                        arguments.peer_python, directory / "tensorstore", directory / "frames.npy", burst_s
                    )
                )
        print(f"Peak rate: {statistics.median(rates):.0f} frames/s")
        if peer_rates:
            ratio = statistics.median(rates) / statistics.median(peer_rates)
            print(f"tensorstore, synced, with no journal: {statistics.median(peer_rates):.0f} frames/s", end="; ")
            print(f"tomoscope is {ratio:.2f}x")
        measure_open_time(directory, frames[0, :, :8, :64])


if __name__ == "__main__":
    main()
