"""The reconstruction options that several commands take."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from tomoscope.reconstruction.registry import list_methods


def format_method_help(modality: Literal["fmt", "pat"]) -> str:
    """List the registered methods of `modality`, for the help of `--method`."""
    return f"{modality.upper()}: {', '.join(method.name for method in list_methods(modality))}."


Projections = Annotated[int | None, typer.Option(help="Use this many of the angles or elements.")]
Frame = Annotated[int | None, typer.Option(help="The time point, from 0; the first by default.")]
Height = Annotated[float | None, typer.Option(help="PAT: only the slice at this height.")]
Gating = Annotated[bool | None, typer.Option(help="PAT: average only the repeats between breaths; on by default.")]
SoundSpeed = Annotated[str | None, typer.Option(metavar="SPEED|auto", help="PAT: or auto, to focus.")]
BodySoundSpeed = Annotated[str | None, typer.Option(metavar="SPEED|auto", help="PAT: in the body.")]
Field = Annotated[float | None, typer.Option(help="PAT: the image's full width.")]
Pixels = Annotated[int | None, typer.Option(help="PAT: pixels across the image.")]
Band = Annotated[tuple[float, float] | None, typer.Option(metavar="LOW HIGH", help="PAT: pass band.")]
Signal = Annotated[str | None, typer.Option(help="PAT: back-project derivative, direct or hilbert.")]
Deconvolve = Annotated[bool | None, typer.Option(help="PAT: undo the elements' impulse response.")]
Smoothing = Annotated[float | None, typer.Option(help="PAT: total variation's weight in model-based.")]
Weights = Annotated[Path | None, typer.Option(help="A file made by `tomoscope train`.")]
Device = Annotated[str | None, typer.Option(help="A torch device; the GPU by default, if there is one.")]
