"""Scores FMT on simulated injected mice, from camera frames to targets, ROIs and their intervals."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter

from tomoscope.core.arrays import Array
from tomoscope.core.fmt_simulation import Dose
from tomoscope.core.result import Result
from tomoscope.core.scan import Scan
from tomoscope.fmt.geometry.grid import VoxelGrid
from tomoscope.reconstruction import reconstruct
from tomoscope.simulator.fmt.rig import FmtSimulator
from tomoscope.workflows.acquire.api import acquire
from tomoscope.workflows.live import Session

_DOSES: tuple[Dose, ...] = ("targeted", "renal", "hepatic")
_RESOLUTION_SIGMA_MM = 3 / 2.355
_DETECTION_RADIUS_MM, _MATCHED_MM = 2.0, 3.0
_ROI_MARGIN_MM, _RANDOM_ROI_COUNT, _RANDOM_ROI_RADII_MM = 1.5, 3, (3.0, 7.0)
_MIN_ROI_MEASURED_FRACTION = 0.9


@dataclass(frozen=True, eq=False)
class SimulatedMouseScan:
    """A scan, with the true dye as point sources."""

    scan: Scan
    points_mm: Array
    amounts_mm2: Array

    @property
    def tumours(self) -> list[dict[str, Any]]:
        return list((self.scan.header.truth or {})["tumours"])

    def rasterise_amounts(self, grid: VoxelGrid) -> Array:
        """Return the (z, y, x) yield times volume in each voxel, in mm^2."""
        edges = [np.arange(size + 1) - 0.5 for size in grid.shape]
        return np.histogramdd(grid.convert_to_indices(self.points_mm), edges, weights=self.amounts_mm2)[0]


@dataclass
class MouseScores:
    """Lists that grow by mouse, by tumour, by matched target or by ROI."""

    correlations: list[float] = field(default_factory=list)
    tumour_distances_mm: list[float] = field(default_factory=list)
    tumour_roi_errors: list[float] = field(default_factory=list)
    false_counts: list[int] = field(default_factory=list)
    control_has_target: list[bool] = field(default_factory=list)
    target_is_covered: list[bool] = field(default_factory=list)
    roi_is_covered: list[bool] = field(default_factory=list)

    def add_result(self, mouse: SimulatedMouseScan, result: Result, rng: np.random.Generator) -> None:
        assert result.body is not None
        grid = VoxelGrid(result.origin_mm, result.spacing_mm[0], result.image.shape)
        truth = mouse.rasterise_amounts(grid)
        is_measured = np.ones(grid.shape, bool) if result.measured is None else result.measured
        blurred = [gaussian_filter(volume, _RESOLUTION_SIGMA_MM / grid.step_mm) for volume in (result.image, truth)]
        self.correlations.append(np.corrcoef([volume[is_measured & result.body] for volume in blurred])[0, 1])
        self._score_targets(mouse, result)

        points_mm = grid.compute_points()
        spheres = [(tumour["centre_xyz_mm"], tumour["diameter_mm"] / 2 + _ROI_MARGIN_MM) for tumour in mouse.tumours]
        random_centres_mm = rng.choice(points_mm[is_measured & result.body], _RANDOM_ROI_COUNT)
        spheres += zip(random_centres_mm, rng.uniform(*_RANDOM_ROI_RADII_MM, _RANDOM_ROI_COUNT), strict=True)
        for index, (centre_mm, radius_mm) in enumerate(spheres):
            mask = np.linalg.norm(points_mm - centre_mm, axis=-1) <= radius_mm
            if not mask.any() or is_measured[mask].mean() < _MIN_ROI_MEASURED_FRACTION:
                continue
            true_mm2 = truth[mask].sum()
            if index < len(mouse.tumours):
                self.tumour_roi_errors.append(abs(result.image[mask].sum() * grid.step_mm**3 / true_mm2 - 1))
            if interval := result.compute_total_interval(mask):
                self.roi_is_covered.append(interval[0] <= true_mm2 <= interval[1])

    def summarise_scores(self) -> dict[str, str | float]:
        """Return the table's columns. A column with no cases holds a dash."""
        columns: dict[str, tuple[Any, Sequence[float]]] = {
            "correlation": (np.mean, self.correlations),
            "tumour ROI error": (np.median, self.tumour_roi_errors),
            "found": (np.mean, [distance_mm <= _DETECTION_RADIUS_MM for distance_mm in self.tumour_distances_mm]),
            "false per scan": (np.mean, self.false_counts),
            "controls with a target": (np.mean, self.control_has_target),
            "target coverage": (np.mean, self.target_is_covered),
            "ROI coverage": (np.mean, self.roi_is_covered),
        }
        return {name: round(float(reduce(cases)), 3) if cases else "-" for name, (reduce, cases) in columns.items()}

    def _score_targets(self, mouse: SimulatedMouseScan, result: Result) -> None:
        unmatched = list(result.targets)
        for tumour in mouse.tumours:
            distances_mm = [
                np.linalg.norm(np.subtract(target.centre_xyz_mm, tumour["centre_xyz_mm"])) for target in unmatched
            ]
            self.tumour_distances_mm.append(float(min(distances_mm, default=np.inf)))
            if self.tumour_distances_mm[-1] < _MATCHED_MM:
                target = unmatched.pop(int(np.argmin(distances_mm)))
                if interval := target.amount_interval_mm2:
                    self.target_is_covered.append(interval[0] <= tumour["amount_mm2"] <= interval[1])
        self.false_counts.append(len(unmatched))
        if not mouse.tumours:
            self.control_has_target.append(bool(unmatched))


def simulate_mouse_scan(path: Path, seed: int) -> SimulatedMouseScan:
    """Scan a mouse on `sim-torso`. The dose's route cycles with `seed`, and an odd seed has no tumour."""
    dose, sessions = _DOSES[seed % len(_DOSES)], list[Session]()
    simulation = {"seed": seed, "rig_seed": seed, "dose": dose, "tumours": "none" if seed % 2 else "random"}
    scan = acquire("sim-torso", path, method="none", simulation=simulation, on_connect=sessions.append).scan
    simulator = sessions[0].simulator
    assert isinstance(simulator, FmtSimulator)
    scene = simulator.scene
    assert scene.injected_mouse is not None
    dose_fraction = scene.simulation.compute_dye_fraction(scene.simulation.since_injection_s)
    return SimulatedMouseScan(scan, *scene.injected_mouse.list_dye_sources(dose, dose_fraction))


def evaluate_mice(
    output: Path | None,
    count: int,
    seed: int,
    weights: Path | None = None,
    methods: Sequence[str] = ("bayes", "map-pgan"),
) -> list[dict[str, str | float]]:
    """Return a row for each method, over the mice of `count` consecutive seeds. Plot the first in `output`."""
    scores = {method: MouseScores() for method in methods}
    for mouse_seed in range(seed, seed + count):
        with tempfile.TemporaryDirectory() as directory:
            mouse = simulate_mouse_scan(Path(directory, "mouse.zarr"), mouse_seed)
            results = [reconstruct(mouse.scan, method, weights=weights) for method in methods]
        for result in results:
            scores[result.method].add_result(mouse, result, np.random.default_rng(mouse_seed))
        if output is not None and mouse_seed == seed:
            _plot_projections(output, mouse, results)
    return [{"method": method, **method_scores.summarise_scores()} for method, method_scores in scores.items()]


def _plot_projections(output_directory: Path, mouse: SimulatedMouseScan, results: Sequence[Result]) -> None:
    grid = VoxelGrid(results[0].origin_mm, results[0].spacing_mm[0], results[0].image.shape)
    true_yield = gaussian_filter(mouse.rasterise_amounts(grid), 1.0) / grid.step_mm**3
    volumes = [("truth", true_yield, grid.compute_axes()[::2])]
    volumes += [(result.method, result.image, result.axes_mm()[::2]) for result in results]
    figure = Figure(figsize=(3.2 * len(volumes) + 1, 4.6), layout="constrained")
    figure.suptitle("Maximum projections along y, in mm. Simulated: 6 projections at 3 heights.")
    panels = figure.subplots(1, len(volumes), sharex=True, sharey=True)
    for axes, (title, volume, (z_mm, x_mm)) in zip(panels, volumes, strict=True):
        mesh = axes.pcolormesh(x_mm, z_mm, 1e3 * volume.max(1), cmap="inferno", vmin=0, vmax=1e3 * true_yield.max())
        axes.set(title=title, aspect="equal")
    figure.colorbar(mesh, ax=panels, label="yield (0.001/mm)")
    output_directory.mkdir(parents=True, exist_ok=True)
    figure.savefig(output_directory / "fmt-mice.png", dpi=80)
