"""`tomoscope export`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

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
    show_progress_bar,
)
from tomoscope.storage.exporters.registry import EXPORTERS

if TYPE_CHECKING:
    from tomoscope.rendering.colormaps import ColormapName

_FORMAT_HELP = f"One of {', '.join(exporter.name for exporter in EXPORTERS)}. By default, the output's suffix decides."


def export(
    scan: Annotated[Path, typer.Argument(metavar="SCAN", help="A scan, or a file that `reconstruct` takes.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The file; an unused name by default.")] = None,
    format_name: Annotated[str | None, typer.Option("--format", help=_FORMAT_HELP)] = None,
    result: ResultOption = None,
    image: ImageOption = None,
    spectra: SpectraOption = None,
    frame: Annotated[int | None, typer.Option(help="The time point, from 0; the result's own by default.")] = None,
    rois: RoisOption = None,
    subtract_baseline: BaselineFlag = True,
    levels: Annotated[tuple[float, float] | None, typer.Option(metavar="LOW HIGH", help="A figure's scale.")] = None,
    colormap: Annotated[str | None, typer.Option(help="grey, inferno, viridis, turbo, green or blue-red.")] = None,
    slices_mm: Annotated[
        tuple[float, float, float] | None,
        typer.Option(metavar="X Y Z", help="Draw a volume's slices through this point, in place of projections."),
    ] = None,
    anatomy: Annotated[bool, typer.Option(help="Draw the signal over the silhouette, CT or PAT image.")] = True,
    draw_rois: Annotated[bool, typer.Option(help="Outline the ROIs in a figure or a movie.")] = True,
    frames_per_second: Annotated[float, typer.Option(help="A movie's speed.")] = 5.0,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Write a scan's image, figure, movie, numbers or raw sinograms in an open format."""
    from tomoscope.workflows.export import export_scan

    with show_progress_bar("Exporting") as progress:
        path = export_scan(
            scan,
            output,
            format_name,
            result,
            image=image,
            spectra=spectra,
            frame=frame,
            rois=rois,
            subtract_baseline=subtract_baseline,
            levels=levels,
            colormap=cast("ColormapName | None", colormap),
            slices_mm=slices_mm,
            anatomy=anatomy,
            draw_rois=draw_rois,
            frames_per_second=frames_per_second,
            overwrite=overwrite,
            progress=progress,
        )
    print_output_path(scan, path, result, as_json)
