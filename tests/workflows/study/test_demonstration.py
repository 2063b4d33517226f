import numpy as np

from tomoscope import load_result, measure_rois, open_scan
from tomoscope.workflows.rois import load_scan_rois
from tomoscope.workflows.study import demonstration


def test_demonstration_study_recovers_the_simulated_tumours(cli, monkeypatch):
    monkeypatch.setattr(demonstration, "TIMEPOINTS", demonstration.TIMEPOINTS[:2])
    cli("simulate", "--study", "demo", "--group-size", "1")
    for animal in ("m01", "m02"):
        baseline_scan, dosed_scan = open_scan(f"demo/{animal}-baseline.zarr"), open_scan(f"demo/{animal}-1h.zarr")
        (roi,) = load_scan_rois(baseline_scan, load_result(baseline_scan.path))
        assert np.linalg.norm(np.subtract(roi.centre_mm, baseline_scan.header.truth["tumours"][0]["centre_xyz_mm"])) < 1
        assert 0.6 < measure_rois(dosed_scan)[0].pmol / dosed_scan.header.truth["tumours"][0]["pmol"] < 1.5
