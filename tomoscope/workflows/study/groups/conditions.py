"""Experimental conditions: the keys under which a study's values are averaged as replicates."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field

from tomoscope.core.channels import SINOGRAM
from tomoscope.core.instrument.calibration import Calibration, Fit
from tomoscope.core.instrument.geometry import ArrayGeometry
from tomoscope.core.parsing.quantities import normalise_label
from tomoscope.core.scan import Scan
from tomoscope.workflows.study.model import Dosing, StudyScan
from tomoscope.workflows.tables import get_autofluorescence_state

_DOSING_FACTORS = ("probe", "dose", "injection")
_DAILY_FITS = ("dark", "reference")  # these do not set the scale of an image
_CALIBRATED_QUANTITIES = ("pmol", "percent_id", "percent_id_per_g")


@dataclass(frozen=True)
class Condition:
    """Values are averaged only if their conditions are equal."""

    key: tuple[str, ...]
    factors: dict[str, str] = field(compare=False)  # each factor's name and its description

    @property
    def scale_key(self) -> tuple[str, ...]:
        """Values with equal keys can be compared, although the animals' dosing may differ."""
        return tuple(
            factor_key for name, factor_key in zip(self.factors, self.key, strict=True) if name not in _DOSING_FACTORS
        )

    def format_label(self, factor_names: Iterable[str]) -> str:
        return ", ".join(description for name in factor_names if (description := self.factors[name]))


def get_pulse_energy_mj(scan: Scan) -> float | None:
    """Return the energy of the scan's first valid pulse, to which all its images are normalised, if there is one."""
    energies_mj = (energy_mj for record in scan.records(SINOGRAM) for energy_mj in record.pulse_energy_mj or ())
    return next((energy_mj for energy_mj in energies_mj if energy_mj > 0), None)


def get_array_name(scan: Scan) -> str:
    """Identify the detector. An imported scan is named after its file, so its geometry identifies it instead."""
    header = scan.header
    if header.profile:
        return header.instrument
    if isinstance(header.geometry, ArrayGeometry):
        return f"imported, {len(header.geometry.positions_mm)} elements at {header.geometry.sampling_rate_mhz:g} MHz"
    return "imported"


def build_condition(member: StudyScan, dosing: Dosing, quantity: str) -> Condition:
    """Return the condition of the member's values of `quantity` at a time when the animal's state was `dosing`."""
    autofluorescence = get_autofluorescence_state(member.points[0])
    factors = {
        "probe": dosing.probe or "no probe",
        "dose": f"dose {dosing.dose}" if dosing.dose else "no dose",
        "injection": f"after injection {dosing.injection_count}" if dosing.injection_count else "no injection",
        "date": f"undated {member.name}" if member.day is None and not member.design.timepoint else "",
        "origin": "simulated" if member.scan.header.simulated else "measured",
        # A dilution series makes picomoles comparable between instruments.
        "instrument": "" if quantity in _CALIBRATED_QUANTITIES else get_array_name(member.scan),
        "calibration": _describe_calibration(member.scan.header.calibration),
        "method": member.info.method,
        "weights": f"weights {member.info.weights_sha256[:8]}" if member.info.weights_sha256 else "",
        "autofluorescence": autofluorescence and f"autofluorescence {autofluorescence}",
        "scale": "relative scale" if any(note.code == "relative_scale" for note in member.info.notes) else "",
    }
    if member.info.modality == "pat":
        factors |= _describe_pat_scale(member)
    # "Cy 5.5" is "cy5.5", and "42 pmol" is "42pmol". File names are compared exactly.
    key = [text if name == "date" else normalise_label(text) for name, text in factors.items()]
    return Condition(tuple(key), factors)


def list_varying_factors(conditions: Iterable[Condition]) -> list[str]:
    """Return the names of the factors in which `conditions`, all of one modality, differ."""
    first_condition, *other_conditions = conditions
    return [
        name
        for index, name in enumerate(first_condition.factors)
        if any(condition.key[index] != first_condition.key[index] for condition in other_conditions)
    ]


def _describe_calibration(calibration: Calibration | None) -> str:
    """Name a calibration by a digest of the fitted values that set an image's scale."""
    if calibration is None or calibration.factory:
        return "factory calibration" if calibration else "no calibration"
    fits = [*(fit for name, fit in calibration if isinstance(fit, Fit) and name not in _DAILY_FITS), *calibration.dyes]
    values = "".join(fit.model_dump_json(exclude=set(Fit.model_fields)) for fit in fits)
    return f"calibration {hashlib.sha256(values.encode()).hexdigest()[:8]}"


def _describe_pat_scale(member: StudyScan) -> dict[str, str]:
    """Return the settings that change a photoacoustic image's amplitude and cannot be corrected for."""
    options = member.info.options
    wavelength_nm = None if member.info.component else options.get("wavelength_nm")
    band_mhz = options.get("band_mhz")
    needs_energy = member.info.quantity != "oxygen_saturation"
    return {
        "wavelength": f"{wavelength_nm:g} nm" if wavelength_nm else "",
        "pulse energy": "unknown pulse energy" if needs_energy and not get_pulse_energy_mj(member.scan) else "",
        "fluence": "corrected for fluence" if options.get("fluence_corrected") else "",
        "signal": f"{options['signal']} signal" if options.get("signal") else "",
        "band": f"{band_mhz[0]:g} to {band_mhz[1]:g} MHz" if band_mhz else "",
        "deconvolution": "deconvolved" if options.get("deconvolve") else "",
    }
