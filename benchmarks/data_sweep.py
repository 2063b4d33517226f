"""Times opening, importing, exporting and reporting, at a typical size and at 10x that.

    python benchmarks/data_sweep.py

The typical sizes are a table of 441 readings, a series of 10 sinograms of 128 x 2030, and a study of 4 such series.
Images are back-projections of 128 pixels, so that data handling dominates the timings.
"""

import shutil
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np

from tomoscope import open_scan
from tomoscope.core.instrument.geometry import ArrayGeometry
from tomoscope.core.scan import READINGS_COLUMNS, FrameRecord, ScanHeader
from tomoscope.pat.detector_array import build_paper_ring
from tomoscope.storage.listing import list_scans
from tomoscope.storage.store.writer import ScanWriter
from tomoscope.storage.verification import find_damage
from tomoscope.workflows.batch import reconstruct_many
from tomoscope.workflows.export import export_scan
from tomoscope.workflows.importing import import_scan
from tomoscope.workflows.reconstruct import reconstruct_and_store
from tomoscope.workflows.report import write_report
from tomoscope.workflows.study.report import run_study
from tomoscope.workflows.summary import summarise_scan

SMALL_IMAGE_OPTIONS = {"method": "ubp", "pixels": 128}


def write_series(path, frame_count):
    geometry = ArrayGeometry(
        positions_mm=build_paper_ring()[::4].tolist(), sampling_rate_mhz=40, sound_speed_m_s=1500, signal="direct"
    )
    traces = np.random.default_rng(0).normal(0, 60, (1, 128, 2030)).astype(np.int16)
    with ScanWriter.create_scan(path, ScanHeader(modality="pat", geometry=geometry, wavelengths_nm=(800,))) as writer:
        for point in range(frame_count):
            writer.append_frame("sinogram", traces, FrameRecord(point=point, time_s=point))
    return path


def interleave_frames(path):
    """Store the samples as PACFISH does: contiguous, with time points on the fastest axis."""
    with h5py.File(path, "r+") as file:
        file["binary_time_series_data"] = file.pop("binary_time_series_data")[()]


def time_operations(directory, scale):
    durations_s = {}

    def time_call(name, function, *arguments, **options):
        start_s = time.perf_counter()
        function(*arguments, **options)
        durations_s[name] = time.perf_counter() - start_s

    directory.mkdir()
    readings = np.random.default_rng(0).random((441 * scale, 8))
    np.savetxt(directory / "table.csv", readings, "%.6g", ",", header=",".join(READINGS_COLUMNS), comments="")
    time_call("open a readings table", open_scan, directory / "table.csv")
    scan = write_series(directory / "series.zarr", 10 * scale)
    time_call("reconstruct, every frame", reconstruct_and_store, scan, all_frames=True, **SMALL_IMAGE_OPTIONS)
    time_call("info", lambda: summarise_scan(open_scan(scan)))
    time_call("info --verify", find_damage, scan)
    for suffix in (".hdf5", ".csv", ".nii.gz", ".ome.tif", ".png"):
        time_call(f"export {suffix}", export_scan, scan, directory / f"out{suffix}")
    interleave_frames(directory / "out.hdf5")
    time_call("open an IPASC file and read a frame", lambda: open_scan(directory / "out.hdf5").read("sinogram", 0))
    time_call("import IPASC", import_scan, directory / "out.hdf5", directory / "imported.zarr")
    time_call("report", write_report, scan, directory / "report.html")
    scan_path = write_series(directory / "study" / "0.zarr", 10)
    for number in range(1, 4 * scale):
        shutil.copytree(scan_path, scan_path.with_name(f"{number}.zarr"))
    for name in ("reconstruct a study", "reconstruct a finished study"):
        time_call(name, lambda: list(reconstruct_many([scan_path.parent], **SMALL_IMAGE_OPTIONS)))
    time_call("list a study", list_scans, scan_path.parent)
    time_call("study", run_study, scan_path.parent)
    return durations_s


def main():
    with tempfile.TemporaryDirectory() as temporary_directory:
        runs = [time_operations(Path(temporary_directory, str(run)), scale) for run, scale in enumerate((1, 1, 10))]
    _, typical_durations_s, large_durations_s = runs  # the first run is a warm-up
    print(f"{'':38}{'typical':>10}{'10x':>12}")
    for operation, seconds in typical_durations_s.items():
        print(f"{operation:38}{1e3 * seconds:7.0f} ms{1e3 * large_durations_s[operation]:9.0f} ms")


if __name__ == "__main__":
    main()
