import numpy as np
import pytest

from tomoscope.analysis.pat_metrics import compute_psnr, count_disc_errors
from tomoscope.workflows.evaluate import pat as evaluate_pat


def test_metrics_match_known_values():
    axis = np.linspace(-5, 5, 101)
    reference = (np.hypot(axis - 2, axis[:, None]) < 1).astype(float)
    assert compute_psnr(reference + 0.1, reference) == pytest.approx(20)
    images = reference * 0.95, reference * 0.85, reference + 0.3 * reference[:, ::-1]
    assert [count_disc_errors(image, reference, axis, [(2, 0, 2)]) for image in images] == [(0, 0), (1, 0), (0, 1)]


def test_evaluation_writes_table_and_figure(tmp_path, monkeypatch):
    monkeypatch.setattr(evaluate_pat, "PHANTOMS", ("discs",))
    monkeypatch.setattr(evaluate_pat, "ELEMENT_COUNTS", (32,))
    (row,) = evaluate_pat.evaluate_pat_methods(tmp_path, 1, 0, None)
    ubp, interpolated, learned = (float(row[method].split("/")[1]) for method in ("ubp", "interpolate", "pa-gan"))
    assert ubp < interpolated < learned
    assert row["discs right"] == "1/1"
    assert (tmp_path / "pat.png").stat().st_size > 10_000
