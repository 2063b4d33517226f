"""`tomoscope info`"""

from pathlib import Path
from typing import Annotated

import typer

from tomoscope.cli.output import JsonFlag, print_json, print_table

_STUDY_COLUMNS = ("scan", "created", "modality", "animal", "group", "timepoint", "outcome", "frames", "results")


def info(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="A scan, a recording, or a directory of them.")],
    verify: Annotated[
        bool, typer.Option("--verify", help="Check every frame and result against its checksum.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Say what a scan holds and what it lacks, or list a directory of scans."""
    from tomoscope.core.paths.home import expand_user_path
    from tomoscope.storage.listing import is_study
    from tomoscope.storage.verification import find_damage

    path = expand_user_path(path)
    damage = find_damage(path) if verify else []
    verification_fields = {"damage": damage} if verify else {}
    if is_study(path):
        _print_study(path, as_json, verification_fields)
    else:
        _print_scan(path, as_json, verification_fields)
    if verify and not as_json:
        print("\n".join(damage) or "Verified: nothing is damaged.")
    raise typer.Exit(1 if damage else 0)


def _print_scan(path: Path, as_json: bool, verification_fields: dict[str, list[str]]) -> None:
    from tomoscope.rendering.result_text import format_result_lines
    from tomoscope.storage.opening import open_scan
    from tomoscope.storage.results import find_result
    from tomoscope.workflows.summary import (
        build_calibration_rows,
        build_edit_rows,
        build_overview_rows,
        build_protocol_rows,
        build_sample_rows,
        summarise_scan,
    )

    scan = open_scan(path)
    summary = summarise_scan(scan)
    if as_json:
        print_json(summary | verification_fields)
        return
    print(scan.path)
    print_table(build_overview_rows(scan), "  ")
    sections = {
        "Sample": build_sample_rows(scan),
        "Edits": build_edit_rows(scan),
        "Protocol": build_protocol_rows(scan),
        "Calibration": build_calibration_rows(scan.header.calibration),
    }
    for heading, rows in sections.items():
        if rows:
            print(heading)
            print_table(rows, "  ")
    if results := [find_result(scan.path, entry["result"]) for entry in summary["results"]]:
        print("Results" if len(results) == summary["result_count"] else f"Newest of {summary['result_count']} results")
        print_table([(result.name, result.info.label, f"time point {result.info.frame}") for result in results], "  ")
        print(f"Result {results[-1].name}", *format_result_lines(results[-1].info), sep="\n  ")
    for warning in summary["warnings"]:
        print(f"Note: {warning}")


def _print_study(directory: Path, as_json: bool, verification_fields: dict[str, list[str]]) -> None:
    from tomoscope.storage.listing import list_scans
    from tomoscope.workflows.study.table import load_study_table

    rows = [summary.to_dict() for summary in list_scans(directory, include_recordings=True)]
    missing_scans = [
        {"group": row.sample.group, "animal": row.sample.animal, "timepoints": row.missing_timepoints}
        for row in load_study_table(directory).rows
        if row.sample.animal and row.missing_timepoints
    ]
    if as_json:
        print_json(
            {"scan": str(directory), "method": None, "scans": rows, "missing": missing_scans} | verification_fields
        )
        return
    print_table([_STUDY_COLUMNS, *([str(row.get(column, "")) for column in _STUDY_COLUMNS] for row in rows)])
    for row in rows:
        if row["problem"]:
            print(f"Note: {row['problem']}")
        if row["excluded"]:
            print(f"Excluded: {row['scan']}: {row['excluded']}")
    for animal in missing_scans:
        print(f"Missing: {animal['group']} {animal['animal']}: {', '.join(animal['timepoints'])}")
