"""`tomoscope unmix`"""

from pathlib import Path
from typing import Annotated

import typer

from tomoscope.cli import options
from tomoscope.cli.output import JsonFlag, print_json, print_table, serialise_result


def unmix(
    source: Annotated[Path, typer.Argument(metavar="SCAN_OR_FILE", help="A PAT scan at two or more wavelengths.")],
    wavelength_nm: Annotated[list[float] | None, typer.Option(help="Repeat for each one; all by default.")] = None,
    spectra: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME|FILE",
            help="Repeat for each: HbO2, Hb, ICG, water, lipid, melanin or a CSV file. The scan's, or HbO2 and Hb.",
        ),
    ] = None,
    correct_fluence: Annotated[
        bool, typer.Option(help="Correct for the light's loss in a body, if one is found.")
    ] = True,
    water_path_mm: Annotated[
        float | None, typer.Option(help="The light's path in the bath; fitted by default.")
    ] = None,
    method: Annotated[str | None, typer.Option(help=options.format_method_help("pat"))] = None,
    projections: options.Projections = None,
    frame: options.Frame = None,
    height_mm: options.Height = None,
    gating: options.Gating = None,
    sound_speed_m_s: options.SoundSpeed = None,
    body_sound_speed_m_s: options.BodySoundSpeed = None,
    field_mm: options.Field = None,
    pixels: options.Pixels = None,
    band_mhz: options.Band = None,
    signal: options.Signal = None,
    deconvolve: options.Deconvolve = None,
    smoothing: options.Smoothing = None,
    weights: options.Weights = None,
    device: options.Device = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A new scan for frames and results.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Make an image of each spectrum, and of total haemoglobin (HbT) and its oxygen saturation (sO2).

    The scan stores each as a result. sO2 is the newest, so `export`, `report` and `study` then use it by default.
    """
    from tomoscope.workflows.reconstruct import unmix_and_store

    reconstructions = unmix_and_store(
        source, output, wavelength_nm, method=method, projections=projections, frame=frame, weights=weights,
        sound_speed_m_s=sound_speed_m_s, body_sound_speed_m_s=body_sound_speed_m_s, field_mm=field_mm, pixels=pixels,
        band_mhz=band_mhz, signal=signal, deconvolve=deconvolve, smoothing=smoothing, device=device, spectra=spectra,
        correct_fluence=correct_fluence, water_path_mm=water_path_mm, height_mm=height_mm, gating=gating,
    )  # fmt: skip
    *_, last_image = reconstructions.values()
    if as_json:
        images = {
            name: serialise_result(image.scan, image.stored, image.seconds, image.simulated)
            for name, image in reconstructions.items()
        }
        print_json(
            {
                "scan": str(last_image.scan),
                "method": last_image.stored.info.method,
                "images": images,
            }
        )
        return
    simulated_label = "simulated data " if last_image.simulated else ""
    print(f"Unmixed {simulated_label}with {last_image.stored.info.method} in {last_image.seconds:.2f} s.")
    rows = ((name, str(int(image.stored.name)), str(image.stored.preview)) for name, image in reconstructions.items())
    print_table([("Image", "Result", "Preview"), *rows])
    for note in last_image.stored.info.notes:
        print(f"Note: {note}")
    print(f"Scan: {last_image.scan}")
