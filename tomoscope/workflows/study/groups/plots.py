"""A cohort's plots: a translucent curve for each animal, and the group means with their standard errors."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from tomoscope.core.sample import BASELINE
from tomoscope.rendering.figures import Curve, encode_figure, plot_curves
from tomoscope.workflows.report.pages import MAX_PANEL_COUNT
from tomoscope.workflows.rois import TARGETS
from tomoscope.workflows.study.groups.conditions import list_varying_factors
from tomoscope.workflows.study.groups.statistics import (
    AnimalKey,
    Arm,
    Cohort,
    GroupMean,
    Samples,
    VisitSummary,
    compute_group_means,
)
from tomoscope.workflows.study.groups.timeline import get_elapsed_s

_DOTS_PER_INCH = 200
_TIME_UNITS = ((4 * 86400, 86400, "days"), (2 * 3600, 3600, "h"), (0, 60, "min"))  # minimum span, seconds and name


def render_visit_plot(cohort: Cohort, y_label: str) -> bytes | None:
    """Plot against the time since injection, or else the day, or else one category for each mean.

    The baselines are omitted when they have been subtracted from the other scans.
    """
    summaries = [item for item in cohort.by_visit if not (cohort.is_subtracted and item.visit.timepoint == BASELINE)]
    if not summaries:
        return None
    format_arm = _create_arm_formatter(summary.arm for summary in summaries)
    positions, x_label, categories = _select_axis(summaries, format_arm)
    samples: dict[tuple[str, Arm], dict[AnimalKey, Samples]] = defaultdict(lambda: defaultdict(list))
    for summary, x in zip(summaries, positions, strict=True):
        for animal, value in summary.values.items() if x is not None else ():
            samples[summary.roi, summary.arm][animal].append((x or 0, value))
    panels: dict[str, list[Curve]] = defaultdict(list)
    for (roi, arm), samples_by_animal in sorted(samples.items(), key=lambda item: item[0][0] != TARGETS):
        curves = [sorted(curve) for curve in samples_by_animal.values()]
        panels[roi] += _build_curves(format_arm(arm), curves, compute_group_means(curves))
    return _render_panels(cohort, panels, [len(summary.values) for summary in summaries], x_label, y_label, categories)


def render_series_plot(cohort: Cohort, y_label: str) -> bytes | None:
    """Plot the series against time, with a panel for each ROI and visit."""
    if not cohort.by_time:
        return None
    format_arm = _create_arm_formatter(summary.arm for summary in cohort.by_time)
    has_days = any(member.day for member in cohort.members)
    panels: dict[str, list[Curve]] = defaultdict(list)
    for summary in sorted(cohort.by_time, key=lambda summary: summary.roi != TARGETS):
        day = f"day {summary.day}" if has_days and summary.day is not None and summary.visit.elapsed_s is None else ""
        title = ", ".join(filter(None, (summary.roi, day, summary.visit.timepoint)))
        panels[title] += _build_curves(format_arm(summary.arm), summary.curves, summary.means)
    series = [member for member in cohort.members if len(member.points) > 1]
    time_zeros = {"the start" if get_elapsed_s(member) is None else "injection" for member in series}
    animal_counts = [mean.animal_count for summary in cohort.by_time for mean in summary.means]
    return _render_panels(cohort, panels, animal_counts, f"Time since {' or '.join(sorted(time_zeros))} (s)", y_label)


def _select_axis(
    summaries: Sequence[VisitSummary], format_arm: Callable[[Arm], str]
) -> tuple[list[float | None], str, list[str]]:
    """Return each summary's x (None to omit it), the axis label, and the categories if x is not a time."""
    visits = [summary.visit for summary in summaries]
    times_s = [0 if visit.timepoint == BASELINE else visit.elapsed_s for visit in visits]
    if None not in times_s and len(set(times_s)) > 1:
        span_s = max(abs(time_s or 0) for time_s in times_s)
        unit_s, unit = next((seconds, name) for minimum_s, seconds, name in _TIME_UNITS if span_s >= minimum_s)
        return [(time_s or 0) / unit_s for time_s in times_s], f"Time since injection ({unit})", []
    has_days = any(summary.day for summary in summaries)
    if has_days and not any(visit.timepoint for visit in visits):
        return [summary.day for summary in summaries], "Days since the animal's first scan", []
    labels = []
    for summary in summaries:
        day = f"day {summary.day}" if has_days and summary.day is not None else ""
        labels.append("\n".join(filter(None, (*format_arm(summary.arm).split(", "), summary.visit.timepoint, day))))
    categories = list(dict.fromkeys(labels))
    return [categories.index(label) for label in labels], "", categories


def _create_arm_formatter(arms: Iterable[Arm]) -> Callable[[Arm], str]:
    """Return a function that names an arm by its group and by the factors that vary among `arms`."""
    factor_names = list_varying_factors(arm.condition for arm in arms)
    return lambda arm: ", ".join(filter(None, (arm.group, arm.condition.format_label(factor_names))))


def _render_panels(
    cohort: Cohort,
    panels: dict[str, list[Curve]],
    animal_counts: Sequence[int],
    x_label: str,
    y_label: str,
    categories: Sequence[str] = (),
) -> bytes:
    if cohort.is_subtracted != cohort.includes_autofluorescence:  # if both hold, the legend distinguishes the curves
        y_label += "\nbaseline subtracted" if cohort.is_subtracted else "\nincludes autofluorescence"
    simulated = any(member.scan.header.simulated for member in cohort.members)
    figure = plot_curves(dict(list(panels.items())[:MAX_PANEL_COUNT]), x_label, y_label, simulated, categories)
    for axes in figure.axes:
        axes.set_ylim(bottom=min(axes.get_ylim()[0], 0))
    min_count, max_count = min(animal_counts), max(animal_counts)
    count_text = str(min_count) if min_count == max_count else f"{min_count} to {max_count}"
    caption = f"Mean ± SEM, n = {count_text}; faint marks are animals"
    figure.suptitle(caption, x=0.01, ha="left", fontsize=9)
    return encode_figure(figure, dots_per_inch=_DOTS_PER_INCH)


def _build_curves(label: str, curves: Sequence[Samples], means: Sequence[GroupMean]) -> list[Curve]:
    animal_curves = [
        Curve(label, [x for x, _ in curve], [value for _, value in curve], is_translucent=True) for curve in curves
    ]
    errors = [mean.standard_error for mean in means]
    return [*animal_curves, Curve(label, [mean.x for mean in means], [mean.mean for mean in means], errors)]
