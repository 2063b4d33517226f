"""A simulated PAT recording in memory, with no devices or files."""

from pathlib import Path

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.core.instrument.geometry import ArrayGeometry
from tomoscope.core.pat_simulation import PatSimulation
from tomoscope.core.scan import FrameRecord, Scan, ScanHeader
from tomoscope.pat.detector_array import build_paper_ring
from tomoscope.simulator.pat.scene import PatScene


class SimulatedScan(Scan):
    """One pulse at each wavelength, on the paper's ring unless `positions_mm` is provided."""

    def __init__(
        self,
        simulation: PatSimulation,
        positions_mm: Array | None = None,
        wavelengths_nm: tuple[float, ...] = (800.0,),
        samples: int = 2032,
    ) -> None:
        positions = (build_paper_ring() if positions_mm is None else positions_mm).tolist()
        geometry = ArrayGeometry(positions_mm=positions, sampling_rate_mhz=40, sound_speed_m_s=1500, signal="hilbert")
        self.path, self.scene = Path("simulated"), PatScene(simulation, geometry, samples)
        self.header = ScanHeader(modality="pat", simulated=True, geometry=geometry, wavelengths_nm=wavelengths_nm)
        self.sinogram = np.stack([self.scene.simulate_traces(wavelength, 0.0) for wavelength in wavelengths_nm])

    def records(self, channel: str) -> list[FrameRecord]:
        return [FrameRecord()] if channel == "sinogram" else []

    def read(self, channel: str, index: int) -> Array:
        return self.sinogram

    @property
    def complete(self) -> bool:
        return True
