"""A study's outputs: tidy CSV files, figures and one HTML report."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tomoscope.core.errors import InputError
from tomoscope.core.paths.home import expand_user_path
from tomoscope.rendering.formatting import format_number, format_timestamp
from tomoscope.rendering.levels import merge_levels
from tomoscope.rendering.preview import render_preview_png
from tomoscope.storage.exporters.tables import write_csv
from tomoscope.storage.files import check_path_unused, create_atomically, find_unused_path
from tomoscope.storage.store.copying import ProgressCallback
from tomoscope.workflows.report.pages import TABLE_DIGITS, encode_data_url, render_page
from tomoscope.workflows.rois import RoiSource, load_or_reconstruct_result, scale_result
from tomoscope.workflows.study.groups.comparisons import COMPARISON_COLUMNS, compare_groups, select_control_group
from tomoscope.workflows.study.groups.plots import render_series_plot, render_visit_plot
from tomoscope.workflows.study.groups.statistics import Cohort, GroupMean, SeriesSummary, VisitSummary
from tomoscope.workflows.study.measurement import StudyOptions, measure_study
from tomoscope.workflows.study.model import Study, StudyScan
from tomoscope.workflows.summary import MODALITY_TITLES, build_edit_rows
from tomoscope.workflows.tables import DEFAULT_QUANTITIES, TABLE_COLUMNS, get_kinetics_quantities, iter_table_rows

type Row = dict[str, Any]

QUANTITY_TITLES = {
    "total": "Total",
    "pmol": "Amount",
    "percent_id": "Fraction of the dose",
    "percent_id_per_g": "Uptake",
    "mean": "Mean",
    "net_mean": "Net mean",
    "target_to_background": "Target to background",
    "maximum": "Maximum",
    "volume": "Volume",
}
QUANTITIES = tuple(QUANTITY_TITLES)
_KINETICS_TITLES = {"_peak": "Peak", "_auc": "AUC", "_half_life": "Half-life"}
_REQUIREMENTS = {
    "pmol": "a calibrated probe",
    **dict.fromkeys(("percent_id", "percent_id_per_g"), "a calibrated probe and a dose such as 2 nmol"),
    **dict.fromkeys(("net_mean", "target_to_background"), "a background ROI"),
}
_TABLE_COLUMNS = {
    "numbers": (*TABLE_COLUMNS[:4], "day", *TABLE_COLUMNS[4:], "energy_scale"),
    "groups": (
        *("modality", "roi", "group", "day", "time_s", "quantity", "mean", "sem", "animals", "unit"),
        *("component", "condition", "timepoint", "time_since_injection_h"),
    ),
    "comparisons": COMPARISON_COLUMNS,
    "kinetics": (
        "modality",
        "component",
        "roi",
        "group",
        "animal",
        "condition",
        "timepoint",
        "quantity",
        "value",
        "unit",
    ),
}


@dataclass(frozen=True)
class StudyOutput:
    directory: Path
    report: Path
    study: Study
    tables: dict[str, Path]  # "numbers", "groups", "comparisons" and "kinetics"
    figures: list[Path]
    comparisons: list[Row]  # the rows of comparisons.csv


def run_study(
    directory: str | Path,
    output_directory: str | Path | None = None,
    *,
    rois: RoiSource = None,
    quantity: str | None = None,
    component: str | None = None,
    control: str | None = None,
    study_name: str | None = None,
    subtract_baseline: bool = True,
    register: bool = True,
    progress: ProgressCallback | None = None,
) -> StudyOutput:
    """Measure the scans in `directory`, and write report.html, four CSV files and the plots. No scan is changed.

    Args:
        directory: The scans, up to three levels deep.
        output_directory: A new directory; by default an unused name inside `directory`.
        rois: ROIs, a file or a scan. By default the directory's rois.yaml, the scans' own, or else `DEFAULT_ROIS`.
        quantity: One of `QUANTITIES`; by default "total" for FMT and "mean" for PAT.
        component: The image to measure, such as "sO2" or a dye; by default each scan's newest result.
        control: The group that the others are compared with.
        study_name: Measure only the scans whose sample names this study.
        subtract_baseline: Subtract each animal's baseline from its other FMT scans.
        register: Register the ROIs to each scan's pose.
        progress: Receives the counts of measured scans and of all scans.
    """
    if quantity not in (None, *QUANTITIES):
        raise InputError(f"{quantity!r} is not a quantity to plot; choose from {', '.join(QUANTITIES)}.")
    directory = expand_user_path(directory)
    output = (
        find_unused_path(directory, "report", "") if output_directory is None else expand_user_path(output_directory)
    )
    check_path_unused(output)
    study = measure_study(directory, StudyOptions(rois, component, study_name, subtract_baseline, register), progress)
    cohorts = build_cohorts(study, quantity)
    control = select_control_group(list(dict.fromkeys(member.group for member in study.members)), control)
    comparisons = compare_groups(cohorts, control)
    flags = [*study.flags, *(flag for cohort in cohorts for flag in cohort.collect_flags())]
    study = replace(study, flags=sorted(flags, key=lambda flag: flag.scan_name))
    rows = {
        "numbers": _iter_number_rows(study.members),
        "groups": (_build_mean_row(cohort, *mean) for cohort in cohorts for mean in _iter_means(cohort)),
        "comparisons": iter(comparisons),
        "kinetics": (row for cohort in cohorts for row in _iter_kinetics_rows(cohort)),
    }
    with create_atomically(output) as temporary_directory:
        temporary_directory.mkdir()
        for name, columns in _TABLE_COLUMNS.items():
            write_csv(temporary_directory / f"{name}.csv", columns, rows[name])
        sections = [_build_section(cohort, temporary_directory) for cohort in cohorts]
        page = render_page(
            "study.html",
            title=f"Study: {study_name or directory.resolve().name}",
            simulated=any(member.scan.header.simulated for member in study.members),
            scans=_build_scan_table(study.members),
            flags=[*((name, f"Left out: {cause}") for name, cause in study.left_out), *study.flags],
            edits=[(member.name, *row) for member in study.members for row in build_edit_rows(member.scan)],
            comparisons=format_comparisons(comparisons) if comparisons else None,
            sections=sections,
        )
        (temporary_directory / "report.html").write_text(page, "utf-8", "replace")
    tables = {name: output / f"{name}.csv" for name in _TABLE_COLUMNS}
    figures = [output / name for section in sections for name in section["plots"]]
    return StudyOutput(output, output / "report.html", study, tables, figures, comparisons)


def build_cohorts(study: Study, quantity: str | None) -> list[Cohort]:
    """Partition `study.members` into cohorts by modality, component and unit."""
    members_by_kind = defaultdict(list)
    for member in study.members:
        members_by_kind[member.scan.header.modality, member.info.component, member.info.unit].append(member)
    roi_names = [roi.name for roi in study.rois]
    cohorts = [
        Cohort(members, roi_names, quantity or DEFAULT_QUANTITIES[modality])
        for (modality, _, _), members in members_by_kind.items()
    ]
    if not any(
        roi_statistics.is_measured
        for member in study.members
        for point in member.points
        for roi_statistics in point.numbers
    ):
        raise InputError("Every ROI lies outside the measured region of every scan: check the ROIs' positions in mm.")
    if not any(cohort.has_quantity(member) for cohort in cohorts for member in cohort.members):
        name = cohorts[0].quantity
        hint = f"it needs {_REQUIREMENTS[name]}" if name in _REQUIREMENTS else "choose another quantity, or other ROIs"
        raise InputError(f"No scan has a {name} for these ROIs: {hint}.")
    return cohorts


def format_comparisons(comparisons: Sequence[Row]) -> list[list[str]]:
    """Format `comparisons` as a table of strings, whose first row is the header."""

    def format_estimate(row: Row, name: str) -> str:
        value, low, high = (format_number(row[f"{name}{suffix}"], 3) for suffix in ("", "_low", "_high"))
        return value if row[f"{name}_low"] is None else f"{value} ({low} to {high})"

    table = [
        [
            "ROI",
            "Time point",
            "Quantity",
            "Groups (animals)",
            "Difference (95% CI)",
            "Ratio (95% CI)",
            "p",
            "Adjusted p",
        ]
    ]
    for row in comparisons:
        table.append(
            [
                f"{row['roi']}, {row['component']}" if row["component"] else row["roi"],
                row["timepoint"] or ("" if row["day"] is None else f"day {row['day']}"),
                f"{_format_quantity(row['quantity'])} ({row['unit']})",
                f"{row['group']} ({row['animals']}) vs {row['control']} ({row['control_animals']})",
                *(format_estimate(row, name) for name in ("difference", "ratio")),
                *(format_number(row[name], 2) for name in ("p_value", "p_adjusted")),
            ]
        )
    return table


def _format_quantity(name: str) -> str:
    titles = (title for suffix, title in _KINETICS_TITLES.items() if name.endswith(suffix))
    return QUANTITY_TITLES.get(name) or next(titles)


def _iter_number_rows(members: Sequence[StudyScan]) -> Iterator[Row]:
    for member in members:
        study_fields = {"scan": member.name, "group": member.sample.group, "day": member.day}
        for row in iter_table_rows(member.scan, member.info, member.points):
            yield row | study_fields | {"timepoint": member.visit.timepoint, "energy_scale": member.scale}


def _iter_means(cohort: Cohort) -> Iterator[tuple[VisitSummary | SeriesSummary, GroupMean]]:
    yield from ((summary, summary.group_mean) for summary in cohort.by_visit)
    yield from ((summary, mean) for summary in cohort.by_time for mean in summary.means)


def _build_mean_row(cohort: Cohort, summary: VisitSummary | SeriesSummary, mean: GroupMean) -> Row:
    elapsed_s = summary.visit.elapsed_s
    return {
        "modality": cohort.modality,
        "component": cohort.component,
        "roi": summary.roi,
        "group": summary.arm.group,
        "condition": cohort.format_condition(summary.arm),
        "day": summary.day,
        "timepoint": summary.visit.timepoint,
        "time_since_injection_h": None if elapsed_s is None else elapsed_s / 3600,
        "time_s": mean.x if isinstance(summary, SeriesSummary) else None,
        "quantity": cohort.quantity,
        "unit": cohort.unit,
        "mean": mean.mean,
        "sem": mean.standard_error if mean.animal_count > 1 else None,
        "animals": mean.animal_count,
    }


def _iter_kinetics_rows(cohort: Cohort) -> Iterator[Row]:
    for animal_kinetics in cohort.kinetics:
        fields = {
            "modality": cohort.modality,
            "component": cohort.component,
            "roi": animal_kinetics.roi,
            "group": animal_kinetics.arm.group,
            "animal": animal_kinetics.animal[0],
            "condition": cohort.format_condition(animal_kinetics.arm),
            "timepoint": animal_kinetics.visit.timepoint,
        }
        for name, (value, unit) in get_kinetics_quantities(animal_kinetics.kinetics, cohort.unit, "h").items():
            if value is not None:
                yield fields | {"quantity": f"{cohort.quantity}_{name}", "value": value, "unit": unit}


def _build_scan_table(members: Sequence[StudyScan]) -> list[list[str]]:
    table = [["Scan", "Group", "Animal", "Time point", "Day", "Dose", "Recorded", "Images", "Method"]]
    for member in members:
        recorded_text = format_timestamp(member.design.created) if member.design.created else "unknown"
        schedule = member.visit.timepoint, _format_day(member.day), member.sample.dose, recorded_text
        table.append([member.name, member.group, member.animal, *schedule, str(len(member.points)), member.info.label])
    return table


def _build_section(cohort: Cohort, output_directory: Path) -> dict[str, Any]:
    """Return the report section of `cohort`, and save its plots in `output_directory`."""
    value_label = (
        f"{QUANTITY_TITLES[cohort.quantity]}{f' {cohort.component}' if cohort.component else ''} ({cohort.unit})"
    )
    plot_urls = {}
    for name, render_plot in (("groups", render_visit_plot), ("time-courses", render_series_plot)):
        if png := render_plot(cohort, value_label):
            plot_path = find_unused_path(output_directory, f"{cohort.modality}-{name}", ".png")
            plot_path.write_bytes(png)
            plot_urls[plot_path.name] = encode_data_url(png)

    table = [["ROI", "Group", "Time point", "Day", value_label, "Standard error", "Animals"]]
    for summary in cohort.by_visit:
        row = _build_mean_row(cohort, summary, summary.group_mean)
        group = f"{row['group']} ({row['condition']})" if row["condition"] else row["group"]
        numbers = (format_number(row[name], TABLE_DIGITS) for name in ("mean", "sem"))
        table.append([row["roi"], group, row["timepoint"], _format_day(row["day"]), *numbers, row["animals"]])

    levels = merge_levels(member.levels for member in cohort.members)
    images = []
    for member in cohort.members:
        caption = f"{member.group}, {member.animal}, {member.visit.timepoint or f'day {_format_day(member.day)}'}"
        caption += f": {member.name}" + (f", image {member.info.frame}" if len(member.points) > 1 else "")
        result = load_or_reconstruct_result(member.scan, member.info.component)
        result = scale_result(member.quantification.prepare_result(result), member.scale)
        images.append((caption, encode_data_url(render_preview_png(result, member.scan.header.simulated, levels))))
    return {
        "title": MODALITY_TITLES[cohort.modality] + (f": {cohort.component}" if cohort.component else ""),
        "plots": plot_urls,
        "table": table,
        "width": "500px" if "z" in cohort.members[0].info.axes else "330px",
        "images": images,
    }


def _format_day(day: int | None) -> str:
    return "unknown" if day is None else str(day)
