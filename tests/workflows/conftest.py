from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from tomoscope.core.instrument.geometry import ArrayGeometry
from tomoscope.core.protocol import PatProtocol
from tomoscope.core.sample import Sample
from tomoscope.core.scan import FrameRecord, ScanHeader
from tomoscope.storage.store.writer import ScanWriter


@pytest.fixture(autouse=True)
def _use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def ring():
    """A 64-element ring, and the traces of a point at x = 3 and y = -2 mm."""
    angles_rad = np.arange(64) * np.pi / 32
    positions_mm = 20 * np.c_[np.cos(angles_rad), np.sin(angles_rad), 0 * angles_rad]
    arrival_samples = np.linalg.norm(positions_mm - (3, -2, 0), axis=1, keepdims=True) / 1.5 * 20
    lag = (np.arange(512) - arrival_samples) / 3
    geometry = ArrayGeometry(
        positions_mm=positions_mm.tolist(), sampling_rate_mhz=20, sound_speed_m_s=1500, signal="direct"
    )
    return geometry, np.exp(-(lag**2)).astype("f4")


@pytest.fixture
def pat_scan(ring, tmp_path):
    """A factory of scans with one time point for each amplitude in `strengths`, 10 s apart."""

    def write_scan(name="scan.zarr", strengths=(1,), day=0, planned=None, injected_s=None, wavelength_nm=800, **sample):
        header = ScanHeader(
            modality="pat",
            created=datetime(2024, 5, 1, tzinfo=UTC) + timedelta(days=day),
            simulated=True,
            geometry=ring[0],
            wavelengths_nm=(wavelength_nm,),
            protocol=PatProtocol(frames=planned or len(strengths), wavelengths_nm=(wavelength_nm,)),
            sample=Sample(**sample),
        )
        with ScanWriter.create_scan(tmp_path / name, header) as writer:
            if injected_s is not None:
                writer.log_event("injected", time_s=injected_s)
            for point, strength in enumerate(strengths):
                writer.append_frame("sinogram", strength * ring[1][None], FrameRecord(point=point, time_s=10 * point))
            writer.close("stopped" if planned else "complete")
        return writer.path

    return write_scan


@pytest.fixture
def small_image_options():
    """Options for a small image."""
    return "--method", "ubp", "--pixels", "64", "--field-mm", "12.8"


@pytest.fixture
def read_files():
    return lambda directory: {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
