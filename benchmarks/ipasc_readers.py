"""Checks that PATATO opens our IPASC export, gets the same samples, and finds a point where it is.

python benchmarks/ipasc_readers.py --peer-python PYTHON
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from tomoscope.core.instrument.geometry import ArrayGeometry
from tomoscope.core.scan import FrameRecord, ScanHeader
from tomoscope.pat.detector_array import build_paper_ring
from tomoscope.storage.store.writer import ScanWriter
from tomoscope.workflows.export import export_scan

POINT_MM = (3.0, -2.0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="an interpreter that has PATATO")
    python, script = parser.parse_args().peer_python, Path(__file__).parent / "peers" / "patato_reads.py"
    positions_mm = build_paper_ring()[::4]
    arrival_samples = np.linalg.norm(positions_mm - (*POINT_MM, 0), axis=1, keepdims=True) / 1.5 * 40
    traces = (1000 * np.exp(-(((np.arange(2030) - arrival_samples) / 4) ** 2))).astype(np.int16)
    geometry = ArrayGeometry(positions_mm=positions_mm.tolist(), sampling_rate_mhz=40, sound_speed_m_s=1500)
    for wavelengths_nm, frame_count in (((700, 800), 3), ((800,), 1), ((), 2)):
        frame = np.stack([traces] * max(1, len(wavelengths_nm)))
        with tempfile.TemporaryDirectory() as directory:
            header = ScanHeader(modality="pat", geometry=geometry, wavelengths_nm=wavelengths_nm)
            with ScanWriter.create_scan(Path(directory, "scan.zarr"), header) as writer:
                for point in range(frame_count):
                    writer.append_frame("sinogram", frame, FrameRecord(point=point))
            output = subprocess.check_output([python, script, export_scan(writer.path, Path(directory, "scan.hdf5"))])
        peer_report = json.loads(output.splitlines()[-1])
        is_equal = (
            peer_report["shape"] == [frame_count, *frame.shape] and peer_report["sum"] == frame_count * frame.sum()
        )
        print(f"{len(wavelengths_nm)} named wavelengths, {frame_count} frames: equal: {is_equal};", end=" ")
        print(f"the point at {POINT_MM} mm peaks at {tuple(peer_report['peak_xy_mm'])}")
        if not is_equal or not np.allclose(peer_report["peak_xy_mm"], POINT_MM, atol=0.11):
            raise SystemExit(1)


if __name__ == "__main__":
    main()
