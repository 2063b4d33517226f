from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest

from tomoscope.core.instrument.calibration import Calibration, Dye
from tomoscope.core.result import Result, Target
from tomoscope.core.sample import Sample
from tomoscope.core.scan import FrameRecord, ScanHeader
from tomoscope.storage.store.writer import ScanWriter
from tomoscope.workflows.reconstruct import store_result

START = datetime(2024, 5, 1, tzinfo=UTC)
TUMOUR_MM = (6.0, 1.0, 14.0)


def build_mouse_result(tumour_pmol, rotation_deg, shift_mm, method, flattening):
    """A tapered body with 300 pmol of uneven autofluorescence, and a tumour at `TUMOUR_MM` before rotation."""
    z, stage_y, stage_x = np.meshgrid(np.arange(28.0), np.arange(-17.0, 18), np.arange(-17.0, 18), indexing="ij")
    cosine, sine = np.cos(np.radians(rotation_deg)), np.sin(np.radians(rotation_deg))
    x, y = cosine * (stage_x - shift_mm) + sine * stage_y, cosine * stage_y - sine * (stage_x - shift_mm)
    radius_mm = 11 + 1.5 * np.sin(z / 4) + np.cos(3 * np.arctan2(y, x) + z / 8)
    body = np.hypot(x, flattening * y) < radius_mm
    tumour = np.exp(-((x - TUMOUR_MM[0]) ** 2 + (y - TUMOUR_MM[1]) ** 2 + (z - TUMOUR_MM[2]) ** 2) / 2)
    image = body * (3.5e-5 * (1 + x / 15) + 1e-3 * tumour_pmol * tumour / tumour.sum())
    centre_mm = (cosine * 6 - sine + shift_mm, sine * 6 + cosine, 14)
    targets = (Target(centre_xyz_mm=centre_mm, diameter_mm=3, amount_mm2=1e-3 * tumour_pmol),) * (tumour_pmol > 0)
    image = image.astype("f4")
    return Result(image, (0, -17, -17), (1, 1, 1), method, "1/mm", targets=targets, body=body, uncertainty=0.2 * image)


@pytest.fixture
def mouse_scan():
    """A factory of FMT scans in study/ that store a synthetic result with a known tumour amount."""

    def write_scan(
        name,
        tumour_pmol=0,
        *,
        hours=0,
        rotation_deg=0,
        shift_mm=0,
        method="l2",
        mm2_per_pmol=1e-3,
        flattening=1.3,
        **sample,
    ):
        dye = Dye(name="ICG", mm2_per_pmol=mm2_per_pmol, range_pmol=(1, 1000))
        header = ScanHeader(
            modality="fmt",
            created=START + timedelta(hours=hours),
            calibration=Calibration(instrument="rig", created=START, dyes=(dye,)),
            sample=Sample(**{"animal": "m1", "group": "control", "probe": "ICG", "shape": "silhouettes"} | sample),
        )
        with ScanWriter.create_scan(Path("study", f"{name}.zarr"), header) as writer:
            writer.append_frame("readings", np.ones((1, 8)), FrameRecord())
        store_result(
            writer.path, build_mouse_result(tumour_pmol, rotation_deg, shift_mm, method, flattening), evidence=False
        )
        return writer.path

    return write_scan
