"""A sample's bulk attenuation, fitted to a scan's excitation light."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from tomoscope.calibration.plots import Plot, PlotSeries
from tomoscope.core.errors import InputError
from tomoscope.reconstruction.fmt.attenuation import AttenuationFit, fit_scan_attenuation
from tomoscope.reconstruction.fmt.body import resolve_sample
from tomoscope.storage.files import find_unused_path
from tomoscope.storage.opening import open_scan
from tomoscope.workflows.calibrate.plots import write_plots


class AttenuationReport(NamedTuple):
    fit: AttenuationFit
    lines: tuple[str, ...]
    plot_path: Path


def measure_attenuation(scan_path: Path, sample_path: Path | None, output_directory: Path) -> AttenuationReport:
    """Fit the absorption coefficient, and write a plot of the fit in `output_directory`."""
    scan = open_scan(scan_path)
    if scan.header.modality != "fmt":
        raise InputError(f"{scan_path} is a PAT scan, and attenuation is measured from an FMT scan's excitation light.")
    sample = resolve_sample(scan.header.sample, sample_path)
    fit, readings = fit_scan_attenuation(scan, sample)
    verdict = f"Refused. {fit.rejection_reason}" if fit.rejection_reason else "Accepted."
    lines = (
        f"mua_per_mm is {fit.mua_per_mm:g} ± {fit.uncertainty_per_mm:.2g}, where the sample states "
        f"{sample.mua_per_mm:g}; the effective attenuation is {fit.effective_per_mm:.3f}/mm.",
        f"Residual {fit.residual:.1%}. {verdict}",
    )
    distances_mm = np.linalg.norm(readings.detectors_mm - readings.sources_mm, axis=1)
    predicted_excitation = readings.excitation * np.exp(-fit.log_residuals)
    series = (
        PlotSeries("Measured", distances_mm, readings.excitation),
        PlotSeries("Fitted", distances_mm, predicted_excitation),
    )
    plot = Plot("Excitation light", "Distance from the laser spot (mm)", "Excitation", series, log_y=True)
    plot_path = find_unused_path(output_directory, f"{scan_path.stem}-attenuation", ".png")
    return AttenuationReport(fit, lines, write_plots(plot_path, [plot], " ".join(lines)))
