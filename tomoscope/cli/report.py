"""`tomoscope report`"""

from pathlib import Path
from typing import Annotated

import typer

from tomoscope.cli.output import (
    BaselineFlag,
    ImageOption,
    JsonFlag,
    OverwriteFlag,
    ResultOption,
    RoisOption,
    SpectraOption,
    print_output_path,
)


def report(
    scan: Annotated[Path, typer.Argument(metavar="SCAN", help="A scan, or a file that `reconstruct` takes.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The HTML file; an unused name by default.")
    ] = None,
    result: ResultOption = None,
    image: ImageOption = None,
    spectra: SpectraOption = None,
    rois: RoisOption = None,
    subtract_baseline: BaselineFlag = True,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Write a one-file HTML report on a scan, with images, ROI numbers, warnings and a methods paragraph."""
    from tomoscope.workflows.report import write_report

    path = write_report(
        scan,
        output,
        result,
        image=image,
        spectra=spectra,
        rois=rois,
        subtract_baseline=subtract_baseline,
        overwrite=overwrite,
    )
    print_output_path(scan, path, result, as_json)
