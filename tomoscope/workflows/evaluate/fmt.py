"""Scores every FMT method on the MAP-PGAN paper's three simulated cases, beside the paper's Table 2."""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Circle

from tomoscope.analysis.fmt_metrics import score_image
from tomoscope.core.arrays import Array
from tomoscope.core.channels import READINGS
from tomoscope.core.fmt_simulation import SimulatedTarget
from tomoscope.core.result import Result
from tomoscope.core.sample import Sample
from tomoscope.core.scan import FrameRecord, Scan, ScanHeader
from tomoscope.fmt.forward.body_factory import build_body
from tomoscope.fmt.forward.phantoms import PAPER_CASES, build_paper_optodes, build_paper_targets, simulate_fluorescence
from tomoscope.fmt.geometry.grid import VoxelGrid
from tomoscope.reconstruction import reconstruct
from tomoscope.reconstruction.registry import list_methods
from tomoscope.storage.importers.foreign_scan import ForeignChannel, ForeignScan

type Row = dict[str, str | float]

_RELATIVE_NOISE = 0.05
_SLICE_HEIGHT_MM = 7.5
_COLUMN_FORMATS = {"CNR": ".1f", "IoU": ".2f", "error 1 (mm)": ".2f", "error 2 (mm)": ".2f", "time (s)": ".3g"}
_PUBLISHED = {  # CNR, IoU and the two position errors in mm for each case (Table 2), and seconds (Table 3)
    "L2": ([(13.0, 0.30, 2.7, 2.6), (15.3, 0.28, 2.6, 2.5), (14.4, 0.32, 2.5, 2.4)], 20),
    "L1": ([(6.79, 0.45, 1.2, 1.1), (9.15, 0.42, 1.6, 1.8), (5.06, 0.36, 1.0, 1.6)], 256),
    "L0": ([(11.2, 0.43, 1.4, 0.9), (13.7, 0.51, 1.1, 1.0), (15.7, 0.52, 1.2, 1.3)], 433),
    "3D-En-Decoder": ([(25.5, 0.49, 2.1, 0.8), (21.3, 0.55, 0.7, 1.0), (16.4, 0.45, 1.5, 1.7)], 0.17),
    "UHR-DeepFMT": ([(24.3, 0.65, 1.0, 1.2), (22.1, 0.61, 0.9, 0.9), (15.8, 0.54, 1.4, 1.1)], 0.19),
    "MAP-PGAN": ([(25.2, 0.72, 0.7, 0.9), (22.7, 0.67, 0.8, 0.8), (17.6, 0.65, 1.0, 1.0)], 0.18),
}


def evaluate_fmt_methods(output: Path | None, count: int, seed: int, weights: Path | None) -> list[Row]:
    """Return mean metrics over `count` draws of 5% noise at three projections. Plot the first draw in `output`."""
    rng, sample = np.random.default_rng(seed), Sample()
    body, pairs = build_body(sample), build_paper_optodes(3)
    rows: list[Row] = []
    first_results: dict[tuple[str, str], Result] = {}
    for case_index, case in enumerate(PAPER_CASES):
        targets = build_paper_targets(case)
        excitation, fluorescence = body.compute_excitation(*pairs), simulate_fluorescence(body, *pairs, targets)
        noisy_draws = fluorescence * (1 + _RELATIVE_NOISE * rng.standard_normal((count, len(fluorescence))))
        scans = [build_table_scan(np.c_[*pairs, excitation, draw], sample) for draw in noisy_draws]
        reconstruct(scans[0], weights=weights)  # untimed: acquisition builds the operator and loads the network
        for label, (method, yield_per_mm) in _list_runs(targets[0].yield_per_mm).items():
            metrics = []
            for scan in scans:
                start_s = time.perf_counter()
                result = reconstruct(scan, method, weights=weights, yield_per_mm=yield_per_mm)
                duration_s = time.perf_counter() - start_s
                metrics.append((*_compute_metrics(result, targets), duration_s))
                first_results.setdefault((case, label), result)
            rows.append(_build_row(case, label, *np.mean(metrics, 0)))
        for name, (case_metrics, duration_s) in _PUBLISHED.items():
            rows.append(_build_row(case, f"published {name}", *case_metrics[case_index], duration_s))
    if output is not None:
        _plot_slices(output, first_results)
    return rows


def build_table_scan(table: Array, sample: Sample) -> Scan:
    """Return an in-memory scan of a (rows, 8) readings table."""
    header = ScanHeader(modality="fmt", simulated=True, sample=sample)
    frames = ForeignChannel(1, lambda _: FrameRecord(), lambda _: table)
    return ForeignScan(Path("simulated readings"), header, {READINGS: frames})


def _list_runs(true_yield_per_mm: float) -> dict[str, tuple[str, float | None]]:
    """Map each row's label to its method and yield_per_mm. A learned method also runs with the true yield."""
    runs: dict[str, tuple[str, float | None]] = {}
    for method in sorted(list_methods("fmt"), key=lambda method: method.is_learned):
        runs[method.name] = method.name, None
        if method.is_learned:
            runs[f"{method.name}, yield known"] = method.name, true_yield_per_mm
    return runs


def _compute_metrics(result: Result, targets: Sequence[SimulatedTarget]) -> tuple[float, ...]:
    grid = VoxelGrid(result.origin_mm, result.spacing_mm[0], result.image.shape)
    image_score = score_image(result.image, grid, targets, result.body)
    return image_score.cnr, image_score.iou, *image_score.errors_mm


def _build_row(case: str, label: str, *metrics: float) -> Row:
    columns = zip(_COLUMN_FORMATS.items(), metrics, strict=True)
    return {"case": case, "method": label, **{name: float(format(value, spec)) for (name, spec), value in columns}}


def _plot_slices(output_directory: Path, results: dict[tuple[str, str], Result]) -> None:
    row_count = len(PAPER_CASES)
    column_count = len(results) // row_count
    figure = Figure(figsize=(3.1 * column_count, 2.7 * row_count), layout="constrained")
    figure.suptitle("Slices at z = 7.5 mm, in mm. Simulated: 3 projections, 5% noise; circles mark the true targets.")
    panels = figure.subplots(row_count, column_count).flat
    for axes, ((case, label), result) in zip(panels, results.items(), strict=True):
        z_mm, y_mm, x_mm = result.axes_mm()
        plane = result.image[np.abs(z_mm - _SLICE_HEIGHT_MM) < result.spacing_mm[0] * 0.75].mean(0)
        figure.colorbar(axes.pcolormesh(x_mm, y_mm, 1e3 * plane, cmap="inferno", vmin=0), label="yield (0.001/mm)")
        axes.add_patch(Circle((0, 0), Sample().diameter_mm / 2, fill=False, color="grey"))
        for target in build_paper_targets(case):
            axes.add_patch(Circle(target.centre_xyz_mm[:2], target.diameter_mm / 2, fill=False, color="cyan"))
        axes.set(title=f"{case}\n{label}", aspect="equal")
    output_directory.mkdir(parents=True, exist_ok=True)
    figure.savefig(output_directory / "fmt-slices.png", dpi=80)
