"""Selects one of a time point's images by name: a wavelength, an unmixed component or a dye."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tomoscope.analysis.unmixing import SpectrumSource, list_image_names, load_spectra
from tomoscope.core.errors import InputError
from tomoscope.core.result import Result
from tomoscope.core.scan import Scan
from tomoscope.storage.results import iterate_newest_results
from tomoscope.workflows.reconstruct import derive_frame_options, is_outdated, repeat_reconstruction
from tomoscope.workflows.rois import load_or_reconstruct_result
from tomoscope.workflows.study.quantification import Quantification, load_quantification
from tomoscope.workflows.unmix import derive_unmixing_options, unmix

type Spectra = Sequence[SpectrumSource] | None  # None selects those of the result, or else of the protocol

_ANATOMY_WAVELENGTH_NM = 800  # haemoglobin's isosbestic point, where the image does not depend on oxygenation


@dataclass(frozen=True, eq=False)
class DisplayedImage:
    source: Result  # as reconstructed
    result: Result  # as shown, measured and exported: `source` after `prepare_result`
    anatomy: Result | None  # the PAT image under an unmixed one
    siblings: Mapping[str, Result]  # the images of this time point and these options that are already computed
    subtract_baseline: bool
    quantification: Quantification


def format_wavelength(wavelength_nm: float) -> str:
    return f"{wavelength_nm:g} nm"


def get_image_name(result: Result) -> str:
    """Return the name that `list_images` has for `result`, or "" if it has none."""
    wavelength_nm = result.options.get("wavelength_nm")
    return result.component or (format_wavelength(wavelength_nm) if wavelength_nm else "")


def resolve_spectra(scan: Scan, template: Result | None, spectra: Spectra = None) -> Spectra:
    """Return `spectra`, or else those from which `template` was unmixed, or else the protocol's."""
    stored_spectra = template.options.get("spectra") if template else None
    return spectra or stored_spectra or getattr(scan.header.protocol, "spectra", None) or None


def list_images(scan: Scan, spectra: Spectra = None) -> list[str]:
    """List an FMT scan's dyes, or a PAT scan's wavelengths and, with two or more, the images unmixed from them."""
    if scan.header.modality == "fmt":
        return list(scan.header.dyes)
    names = [format_wavelength(wavelength_nm) for wavelength_nm in scan.header.wavelengths_nm]
    return [*names, *list_image_names(spectra)] if len(names) > 1 else names


def compute_images(scan: Scan, template: Result, name: str, spectra: Spectra = None) -> dict[str, Result]:
    """Return the image `name` with the time point and options of `template`, and any computed with it."""
    if scan.header.modality == "fmt":
        return {name: repeat_reconstruction(scan, template, template.frame, dye=name)}
    for wavelength_nm in scan.header.wavelengths_nm:
        if name == format_wavelength(wavelength_nm):
            single_wavelength_template = replace(template, component=None)
            return {
                name: repeat_reconstruction(
                    scan, single_wavelength_template, template.frame, wavelength_nm=wavelength_nm
                )
            }
    if spectra in (None, template.options.get("spectra")) and (
        stored_result := _load_stored_sibling(scan, template, name)
    ):
        return {name: stored_result}
    options = derive_frame_options(scan, template, template.frame) | derive_unmixing_options(template)
    options["spectra"] = resolve_spectra(scan, template, spectra)
    request = {option: value for option, value in template.request.items() if option != "wavelength_nm"}
    return {key: replace(image, request=request) for key, image in unmix(scan, frame=template.frame, **options).items()}


def load_image(
    scan: Scan,
    result: Result | str | int | None,
    name: str | float | None = None,
    spectra: Spectra = None,
    frame: int | None = None,
) -> Result:
    """Return `result` or the stored result that it names, or with its options the image `name` of time point `frame`.

    `name` is case-insensitive, and a number is a wavelength in nm. With `spectra`, it defaults to the last of them.
    """
    template = result if isinstance(result, Result) else load_or_reconstruct_result(scan, result)
    if frame not in (None, template.frame):
        template = repeat_reconstruction(scan, template, frame)
    if name is None and not spectra:
        return template
    if spectra and (scan.header.modality != "pat" or len(scan.header.wavelengths_nm) < 2):
        raise InputError("spectra apply only to a PAT scan with two or more wavelengths.")
    names = list_images(scan, resolve_spectra(scan, template, spectra))
    if name is None:
        name = load_spectra(spectra)[-1].name
    text = (name if isinstance(name, str) else f"{name:g}").strip().casefold()
    matches = [choice for choice in names if choice.casefold() in (text, f"{text} nm")]
    if not matches:
        choices = f"choose {', '.join(names)}" if names else "it has only one"
        raise InputError(f"{scan.path} has no image named {name!r}: {choices}.")
    if matches[0] == get_image_name(template) and not spectra:
        return template
    return compute_images(scan, template, matches[0], spectra or None)[matches[0]]


def prepare_image(
    scan: Scan,
    source: Result,
    siblings: Mapping[str, Result] | None = None,
    *,
    subtract_baseline: bool = True,
    quantification: Quantification | None = None,
) -> DisplayedImage:
    """Subtract the baseline from `source`, and reconstruct the anatomy under it unless `siblings` have that.

    Pass the `quantification` of another time point of the same image, to avoid looking up the animal's scans again.
    """
    images = {**(siblings or {}), get_image_name(source): source}
    anatomy = None
    if source.modality == "pat" and source.component:
        wavelength_nm = min(
            scan.header.wavelengths_nm, key=lambda candidate_nm: abs(candidate_nm - _ANATOMY_WAVELENGTH_NM)
        )
        if (name := format_wavelength(wavelength_nm)) not in images:
            images |= compute_images(scan, source, name)
        anatomy = images[name]
    quantification = quantification or load_quantification(scan, source, subtract_baseline=subtract_baseline)
    return DisplayedImage(
        source, quantification.prepare_result(source), anatomy, images, subtract_baseline, quantification
    )


def _load_stored_sibling(scan: Scan, template: Result, name: str) -> Result | None:
    """Load the stored component `name` that was unmixed together with `template`, if there is one."""
    expected = name, template.frame, template.options | {"unmixed": name}
    for stored_result in iterate_newest_results(scan.path) if template.component else ():
        info = stored_result.info
        if (info.component, info.frame, info.options) == expected and not is_outdated(scan, info):
            return stored_result.load()
    return None
