"""`tomoscope import`"""

from pathlib import Path
from typing import Annotated

import typer

from tomoscope.cli.output import JsonFlag, print_json, show_progress_bar
from tomoscope.storage.importers.registry import IMPORTERS

_AXES_HELP = "The array's axes in order, such as samples,elements,frames."
_DATASET_HELP = "The variable in a .mat or HDF5 file; a struct's field is named as in sensor_data.p."
_SOURCE_HELP = f"The recording, which is never changed: {', '.join(importer.title for importer in IMPORTERS)}."


def import_(
    source: Annotated[Path, typer.Argument(metavar="PATH", help=_SOURCE_HELP)],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The new scan; an unused name by default.")
    ] = None,
    profile: Annotated[str | None, typer.Option(help="The instrument that recorded bare data.")] = None,
    layout: Annotated[Path | None, typer.Option(help="A YAML file that describes bare data.")] = None,
    axes: Annotated[str | None, typer.Option(help=_AXES_HELP)] = None,
    dataset: Annotated[str | None, typer.Option(help=_DATASET_HELP)] = None,
    wavelength_nm: Annotated[list[float] | None, typer.Option(help="Of a bare sinogram; repeat for several.")] = None,
    height_mm: Annotated[
        list[str] | None, typer.Option(metavar="MM", help="Of each slice or laser height; repeat, or START:STOP:STEP.")
    ] = None,
    sample: Annotated[Path | None, typer.Option(help="A sample file: the animal, its shape and optics.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Copy a recording into a new scan.

    Bare sinograms (.mat, .npy, HDF5) need --profile or --layout, and TIFF stacks of FMT projections need --layout.
    The other formats describe themselves.
    """
    from tomoscope.storage.opening import open_scan
    from tomoscope.workflows.importing import import_scan
    from tomoscope.workflows.summary import summarise_scan

    settings = {
        "axes": axes,
        "dataset": dataset,
        "wavelengths_nm": wavelength_nm or None,
        "heights_mm": height_mm or None,
    }
    with show_progress_bar("Importing") as progress:
        path = import_scan(source, output, layout=layout, profile=profile, sample=sample, progress=progress, **settings)
    summary = summarise_scan(open_scan(path))
    if as_json:
        print_json(summary)
        return
    frame_count = summary["frame_count"]
    print(f"Imported {frame_count} {'frame' if frame_count == 1 else 'frames'} into {path}.")
    for warning in summary["warnings"]:
        print(f"Note: {warning}")
