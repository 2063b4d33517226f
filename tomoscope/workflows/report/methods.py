"""A report's methods paragraph. It states only what the scan and the result record."""

from collections.abc import Sequence

from tomoscope.analysis.unmixing import load_spectra
from tomoscope.core.channels import EXCITATION, FLUORESCENCE, READINGS
from tomoscope.core.instrument.geometry import ArrayGeometry
from tomoscope.core.scan import Scan
from tomoscope.reconstruction.registry import list_methods
from tomoscope.rendering.result_text import format_grid
from tomoscope.storage.records import compute_point_times
from tomoscope.storage.results import ResultInfo

_SIGNAL_NAMES = {"derivative": "time derivative", "direct": "recorded pressure", "hilbert": "Hilbert transform"}
_EXPOSURE_TEMPLATES = {"exposure_ms": "exposure {} ms", "em_gain": "EM gain {}", "power_mw": "laser power {} mW"}


def compose_methods_paragraph(scan: Scan, info: ResultInfo) -> str:
    sentences = ["The data were simulated, not measured."] if scan.header.simulated else []
    sentences += {"fmt": _describe_fmt, "pat": _describe_pat}[scan.header.modality](scan, info)
    if len(times_s := list(compute_point_times(scan).values())) > 1:
        duration = f" over {times_s[-1] - times_s[0]:.4g} s" if times_s[-1] != times_s[0] else ""
        sentences.append(f"The series has {len(times_s)} time points{duration}.")
    # A stored result may name a method that this installation does not have.
    description = next((method.description for method in list_methods() if method.name == info.method), info.method)
    weights = f" (weights SHA-256 {info.weights_sha256[:12]})" if info.weights_sha256 else ""
    sentences.append(
        f"Images were reconstructed in tomoscope {info.software} by {description}{weights}, on {format_grid(info)}."
    )
    if info.options.get("unmixed_from_nm"):
        sentences.append(_describe_unmixing(info))
    if any(note.code == "baseline_subtracted" for note in info.notes):
        sentences.append("The animal's baseline image was registered by body shape and subtracted.")
    if info.residual is not None:
        sentences.append(f"The relative residual against the measurements was {info.residual:.1%}.")
    return " ".join(sentences)


def _describe_fmt(scan: Scan, info: ResultInfo) -> list[str]:
    sentences = []
    if table_count := len(scan.records(READINGS)):
        pair_count = len(scan.read(READINGS, min(info.frame, table_count - 1)))
        sentences.append(f"Fluorescence and excitation readings were taken for {pair_count} source and detector pairs.")
    for channel in (EXCITATION, FLUORESCENCE):
        point_records = (record for record in scan.records(channel) if record.point == info.frame)
        if records := [record for record in point_records if record.dye in (None, info.component)]:
            settings = []
            for name, template in _EXPOSURE_TEMPLATES.items():
                if values := [value for record in records if (value := getattr(record, name)) is not None]:
                    settings.append(template.format(_format_range(values)))
            positions = f"{len({record.projection for record in records})} angles"
            if len(heights_mm := {record.height_mm for record in records}) > 1:
                positions += f" and {len(heights_mm)} laser heights"
            sentences.append(f"{channel.title()} images were taken at {positions} ({', '.join(settings)}).")
    if (projection_count := info.options.get("projections")) is not None:
        sentences.append(f"The reconstruction used {projection_count} projections.")
    sentences.append("Fluorescence was divided by excitation (the normalised Born ratio).")
    sample = info.options.get("sample") or dict(scan.header.sample or {})
    if "mua_per_mm" in sample and "musp_per_mm" in sample:
        sentences.append(
            f"Light transport was modelled by diffusion (shape: {sample.get('shape')}; absorption "
            f"{sample['mua_per_mm']:g}/mm; reduced scattering {sample['musp_per_mm']:g}/mm)."
        )
    if info.options.get("attenuation") == "measured":
        sentences.append("The attenuation was then fitted to the excitation light.")
    return sentences


def _describe_pat(scan: Scan, info: ResultInfo) -> list[str]:
    array, options, sentences = scan.header.geometry, info.options, []
    if isinstance(array, ArrayGeometry):
        wavelength = f" at {options['wavelength_nm']:g} nm" if options.get("wavelength_nm") else ""
        element_count, used_count = len(array.positions_mm), options.get("projections")
        subset = f", of which {used_count} were used" if used_count not in (None, element_count) else ""
        sentences.append(
            f"Signals{wavelength} were sampled at {array.sampling_rate_mhz:g} MHz "
            f"by {element_count} ultrasound elements{subset}."
        )
    if len(heights_mm := options.get("slice_heights_mm") or ()) > 1:
        sentences.append(f"The volume has {len(heights_mm)} slices, from {_format_range(heights_mm)} mm.")
    if pulse_counts := options.get("averaged_pulses"):
        gating = ", after gating by breathing" if options.get("gating") else ""
        sentences.append(f"For each image, {_format_range(pulse_counts)} pulses were averaged{gating}.")
    if band_mhz := options.get("band_mhz"):
        sentences.append(f"Traces were band-passed from {band_mhz[0]:g} to {band_mhz[1]:g} MHz, with zero phase.")
    if signal_name := _SIGNAL_NAMES.get(str(options.get("signal"))):
        sentences.append(f"The signal back-projected was the {signal_name}.")
    if isinstance(speed_m_s := options.get("sound_speed_m_s"), int | float):
        sentences.append(f"The speed of sound was taken as {speed_m_s:.0f} m/s.")
    return sentences


def _describe_unmixing(info: ResultInfo) -> str:
    wavelengths = ", ".join(f"{wavelength_nm:g}" for wavelength_nm in info.options["unmixed_from_nm"])
    spectra = ", ".join(spectrum.name for spectrum in load_spectra(info.options.get("spectra")))
    correction = "with no correction for fluence"
    if info.options.get("fluence_corrected"):
        correction = "after correcting the fluence with a diffusion model inside the body's outline"
        if (water_path_mm := info.options.get("water_path_mm")) is not None:
            correction += f", and for {water_path_mm:.0f} mm of water"
    source = f"{wavelengths} nm, with the spectra of {spectra}"
    return f"{info.component} was unmixed from {source}, by least squares, {correction}."


def _format_range(values: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(f"{limit:.4g}" for limit in (min(values), max(values))))
