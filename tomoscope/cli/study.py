"""`tomoscope study`"""

from pathlib import Path
from typing import Annotated

import typer

from tomoscope.cli.output import JsonFlag, RoisOption, print_json, print_table, show_progress_bar

_QUANTITY_HELP = (
    "What to compare: total (FMT's default), pmol, percent_id, percent_id_per_g, mean (PAT's default), net_mean, "
    "target_to_background, maximum or volume."
)


def study(
    directory: Annotated[Path, typer.Argument(help="A directory of scans, which are not changed.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A new directory; DIRECTORY/report by default.")
    ] = None,
    rois: RoisOption = None,
    quantity: Annotated[str | None, typer.Option(help=_QUANTITY_HELP)] = None,
    component: Annotated[str | None, typer.Option(help="The image to measure, such as sO2 or a dye.")] = None,
    control: Annotated[str | None, typer.Option(help="The group that the others are compared with.")] = None,
    study_name: Annotated[str | None, typer.Option("--study", help="Only the scans that name this study.")] = None,
    subtract_baseline: Annotated[bool, typer.Option(help="Subtract each animal's baseline (FMT).")] = True,
    register: Annotated[bool, typer.Option(help="Make the ROIs follow each animal's pose.")] = True,
    as_json: JsonFlag = False,
) -> None:
    """Compare a directory of scans: group means, effects and kinetics, with flags on scans that differ."""
    from tomoscope.workflows.study.report import format_comparisons, run_study

    with show_progress_bar("Measuring") as progress:
        study_output = run_study(
            directory,
            output,
            rois=rois,
            quantity=quantity,
            component=component,
            control=control,
            study_name=study_name,
            subtract_baseline=subtract_baseline,
            register=register,
            progress=progress,
        )
    measured_study = study_output.study
    if as_json:
        print_json(
            {
                "scan": str(directory),
                "method": ", ".join(dict.fromkeys(member.info.method for member in measured_study.members)),
                "output": str(study_output.report),
                "scans": [member.name for member in measured_study.members],
                "flags": measured_study.flags,
                "left_out": dict(measured_study.left_out),
                "comparisons": study_output.comparisons,
            }
        )
        return
    print(f"Scans measured: {len(measured_study.members)}. ROIs: {', '.join(roi.name for roi in measured_study.rois)}.")
    for scan_name, cause in measured_study.left_out:
        print(f"{scan_name} was left out: {cause}")
    for scan_name, message in measured_study.flags:
        print(f"{scan_name}: {message}")
    if study_output.comparisons:
        print_table(format_comparisons(study_output.comparisons))
    print(f"Wrote {study_output.report}, with {', '.join(path.name for path in study_output.tables.values())}.")
