"""`tomoscope edit`"""

from pathlib import Path
from typing import Annotated

import typer

from tomoscope.cli.output import JsonFlag, print_json, print_table
from tomoscope.core.errors import InputError


def edit(
    scan: Annotated[Path, typer.Argument(help="A stored scan.")],
    study: str | None = None,
    animal: str | None = None,
    group: str | None = None,
    baseline: Annotated[bool | None, typer.Option(help="Whether the scan precedes the injection.")] = None,
    timepoint: Annotated[str | None, typer.Option(help="The time since injection, such as 24h, or any label.")] = None,
    weight_g: Annotated[float | None, typer.Option(help="The animal's weight.")] = None,
    probe: str | None = None,
    dose: Annotated[str | None, typer.Option(help="With its unit, such as 2nmol or 80nmol/kg.")] = None,
    injected_at: Annotated[str | None, typer.Option(help="Such as 2027-03-01T09:30.")] = None,
    operator: str | None = None,
    notes: str | None = None,
    exclude: Annotated[str | None, typer.Option(metavar="REASON", help="Leave the scan out of its study.")] = None,
    include: Annotated[bool, typer.Option("--include", help="Undo an exclusion.")] = False,
    reason: Annotated[str, typer.Option(help="Why the values are corrected, for the log.")] = "",
    as_json: JsonFlag = False,
) -> None:
    """Correct a scan's animal, group, time point or dose, or exclude it. The original values stay in its log."""
    fields = {name: value for name, value in locals().items() if value is not None}
    from tomoscope.core.sample import DESIGN_FIELDS
    from tomoscope.workflows.study.corrections import edit_scan
    from tomoscope.workflows.summary import build_edit_rows, summarise_scan

    if exclude is not None and (include or not exclude.strip()):
        raise InputError("--exclude needs a reason, and cannot be combined with --include.")
    changes = {name: fields[name] for name in DESIGN_FIELDS if name in fields}
    edited_scan = edit_scan(scan, reason=reason, excluded="" if include else exclude, **changes)
    if as_json:
        print_json(summarise_scan(edited_scan))
    elif rows := build_edit_rows(edited_scan):
        print(f"Edits of {edited_scan.path}")
        print_table(rows, "  ")
    else:
        print(f"{edited_scan.path} has no edits.")
