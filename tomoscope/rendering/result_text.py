"""A result as text, identical on the command line and in reports."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from tomoscope.core.result import OrganAmount, Result, Target
from tomoscope.rendering.formatting import align_columns, format_interval, format_number, format_unit
from tomoscope.storage.results import ResultInfo

if TYPE_CHECKING:  # every reconstruction imports this module, and few need these
    from tomoscope.analysis.kinetics import Kinetics
    from tomoscope.analysis.rois import RoiStatistics

_BASELINE_STATES = {
    "baseline_subtracted": "Baseline subtracted",
    "includes_autofluorescence": "Includes autofluorescence",
}
_MAX_LISTED_WAVELENGTHS = 3
_PAT_OPTION_FORMATS = {"projections": "{:g} elements", "wavelength_nm": "{:g} nm", "sound_speed_m_s": "{:.0f} m/s"}


def format_target_position(target: Target) -> str:
    intervals = [f" ± {half_width:.2f}" for half_width in target.uncertainty_xyz_mm or ()] or [""] * 3
    coordinates = zip("xyz", target.centre_xyz_mm, intervals, strict=True)
    return ", ".join(f"{axis} {centre:z.2f}{interval}" for axis, centre, interval in coordinates) + " mm"


def format_target_size(target: Target) -> str:
    return f"{target.diameter_mm:.1f} mm across" + ("" if target.size_known else " (poorly determined)")


def format_target_amount(target: Target) -> str:
    """The 95% interval follows the first amount."""

    def format_amount(value: float, unit: str, interval: tuple[float, float] | None) -> str:
        return f"{value:.3g} {unit}" + (f" ({format_interval(interval)})" if interval else "")

    if target.pmol is None:
        return f"{format_amount(target.amount_mm2, 'mm²', target.amount_interval_mm2)}, as yield × volume"
    return f"{format_amount(target.pmol, 'pmol', target.pmol_interval)}, {target.amount_mm2:.3g} mm² (yield × volume)"


def build_organ_table(organs: Sequence[OrganAmount]) -> list[list[str]]:
    """The first row is the header. Amounts are in pmol if the dye is calibrated, and otherwise in mm²."""
    has_pmol = any(organ.pmol is not None for organ in organs)
    table = [["Organ", "pmol" if has_pmol else "Yield (mm²)", "95% interval", "Measured"]]
    for organ in organs:
        amount = organ.pmol if has_pmol else organ.amount_mm2
        interval = organ.pmol_interval if has_pmol else organ.amount_interval_mm2
        amount_text = "not measured" if amount is None else format_number(amount)
        table.append([organ.name, amount_text, format_interval(interval), f"{organ.measured_fraction:.0%}"])
    return table


def format_roi_values(statistics: RoiStatistics, digits: int = 3) -> dict[str, str]:
    """Each number that an ROI has, keyed by a title with its unit. An amount's 95% interval is in parentheses."""
    is_area = statistics.volume_unit == "mm^2"
    quantities = {
        "Amount (pmol)": (statistics.pmol, statistics.pmol_interval),
        "%ID": (statistics.percent_id, None),
        "%ID/g": (statistics.percent_id_per_g, None),
        f"Total ({format_unit(statistics.total_unit)})": (statistics.total, statistics.total_interval),
        f"Mean ({statistics.unit})": (statistics.mean, None),
        f"Net mean ({statistics.unit})": (statistics.net_mean, None),
        "Target to background": (statistics.target_to_background, None),
        f"Maximum ({statistics.unit})": (statistics.maximum, None),
        f"{'Area' if is_area else 'Volume'} ({format_unit(statistics.volume_unit)})": (statistics.volume, None),
    }
    if statistics.unit == "fraction":  # the integral of a saturation has no meaning
        del quantities[f"Total ({format_unit(statistics.total_unit)})"]
    values = {
        title: format_number(value, digits) + (f" ({format_interval(interval)})" if interval else "")
        for title, (value, interval) in quantities.items()
        if value is not None
    }
    if statistics.centroid_mm:
        values["Centroid (mm)"] = ", ".join(f"{coordinate:z.1f}" for coordinate in statistics.centroid_mm)
    return values | {"Measured": f"{statistics.measured_fraction:.0%}"}


def build_kinetics_table(kinetics_by_roi: Mapping[str, Kinetics | None]) -> list[list[str]]:
    """The first row is the header. Times are in seconds. An ROI without kinetics has no row."""
    table = [["ROI", "Peak", "at (s)", "AUC", "Half-life (s)"]]
    for name, kinetics in kinetics_by_roi.items():
        if kinetics is not None:
            values = kinetics.peak, kinetics.time_to_peak, kinetics.area, kinetics.half_life
            table.append([name, *map(format_number, values)])
    return table


def format_scale_title(result: Result) -> str:
    """The quantity and the unit, for a colour bar."""
    if result.modality == "fmt":
        name = f"{result.component} yield" if result.component else "Fluorescence yield"
    else:
        name = result.component or "Signal"
    return f"{name} ({result.unit})"


def compute_measured_fraction(result: Result) -> float:
    """The fraction of the body, or of the image if it has none, that the data support."""
    if result.measured is None:
        return 1.0
    measured = result.measured if result.body is None else result.measured[result.body.astype(bool)]
    return float(measured.mean()) if measured.size else 0.0


def format_coverage(result: Result) -> str:
    """A sentence on the part of an FMT body that was not measured. Empty if all of it was."""
    if result.modality != "fmt" or result.measured is None or (fraction := compute_measured_fraction(result)) == 1:
        return ""
    measured = result.measured if result.body is None else result.measured & result.body.astype(bool)
    heights_mm = result.axes_mm()[0][measured.any(axis=(1, 2))]
    band = f"; the data cover z from {heights_mm[0]:z.0f} to {heights_mm[-1]:z.0f} mm" if heights_mm.size else ""
    return f"Not measured: {1 - fraction:.0%} of the body{band}."


def format_baseline_state(result: Result) -> str:
    """Whether an FMT image of an animal includes its autofluorescence. Empty for any other image."""
    return next((_BASELINE_STATES[note.code] for note in result.notes if note.code in _BASELINE_STATES), "")


def format_wavelengths(result: Result) -> str:
    """A PAT image's wavelength, or those from which it was unmixed. Empty if the result records none."""
    if wavelengths_nm := result.options.get("unmixed_from_nm"):
        if len(wavelengths_nm) > _MAX_LISTED_WAVELENGTHS:
            return f"{len(wavelengths_nm)} wavelengths, {min(wavelengths_nm):g} to {max(wavelengths_nm):g} nm"
        return f"{', '.join(f'{wavelength_nm:g}' for wavelength_nm in wavelengths_nm)} nm"
    wavelength_nm = result.options.get("wavelength_nm")
    return f"{wavelength_nm:g} nm" if wavelength_nm else ""


def format_grid(info: ResultInfo) -> str:
    shape = " × ".join(map(str, info.shape))
    spacings = " × ".join(dict.fromkeys(f"{spacing:.4g}" for spacing in info.spacing_mm))
    elements = "voxels (z, y, x)" if "z" in info.axes else "pixels"
    return f"{shape} {elements} of {spacings} mm, in {info.unit}"


def format_residual(residual: float) -> str:
    """A relative residual above 1 is no fraction of the signal: an empty image would fit better."""
    if residual > 1:
        return f"the misfit is {residual:.2f} times the measured signal, because of artefacts such as streaks"
    return f"{residual:.1%} of the measured signal is left unexplained"


def format_result_lines(info: ResultInfo) -> list[str]:
    """The summary that the command line prints: the grid or the targets and organs, the residual and the notes."""
    lines = []
    if info.modality == "pat":
        settings = [
            template.format(value)
            for name, template in _PAT_OPTION_FORMATS.items()
            if isinstance(value := info.options.get(name), int | float)
        ]
        lines.append(f"Image: {'; '.join([format_grid(info), *settings])}")
    elif not info.targets:
        lines.append("Targets: no target found")
    for number, target in enumerate(info.targets, 1):
        lines.append(f"Target {number}: {format_target_position(target)}")
        lines.append(f"  size {format_target_size(target)}; amount {format_target_amount(target)}")
    if any(target.uncertainty_xyz_mm or target.amount_interval_mm2 for target in info.targets):
        lines.append("The ranges are 95% intervals.")
    if info.organs:
        lines += ["Amounts by organ:", *(f"  {line}" for line in align_columns(build_organ_table(info.organs)))]
    if info.residual is not None:
        lines.append(f"Fit to the data: {format_residual(info.residual)}.")
    return lines + [f"Note: {note}" for note in info.notes]
