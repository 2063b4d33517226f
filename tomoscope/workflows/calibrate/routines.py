"""The registry of calibration routines."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tomoscope.calibration.fit_report import FitReport
from tomoscope.core.errors import InputError
from tomoscope.core.instrument.calibration import Fit
from tomoscope.core.instrument.profile import Profile
from tomoscope.core.record import Record
from tomoscope.storage.calibrations import list_calibration_statuses
from tomoscope.workflows.calibrate import fmt, pat


@dataclass(frozen=True)
class Routine:
    name: str
    title: str
    purpose: str
    run: Callable[..., FitReport[Fit]]  # takes a station, and an instance of `inputs` if that is set
    unit: str  # of the residual
    advice: str  # shown when the residual exceeds its limit
    prerequisites: tuple[str, ...] = ()  # routine names
    inputs: type[Record] | None = None


_FMT_ORDER = ("dark", "flat", "gain", "axis", "spot", "bleed")
_ROUTINES = {
    "fmt": (
        Routine(
            name="dark",
            title="Dark level and hot pixels",
            purpose="Finds the pixels to exclude, with the stage empty and the light off.",
            run=fmt.calibrate_dark,
            unit="counts/s",
            advice="The dark signal is not uniform: check the enclosure for light leaks.",
        ),
        Routine(
            name="flat",
            title="Flat field",
            purpose="Corrects vignetting and sensor response, using the back-light.",
            run=fmt.calibrate_flat,
            unit="%",
            advice="The image is not smooth: empty the stage, and clean the filter.",
            prerequisites=_FMT_ORDER[:1],
        ),
        Routine(
            name="gain",
            title="Conversion and EM gain",
            purpose="Makes frames at different gains comparable, using the blank block.",
            run=fmt.calibrate_gain,
            unit="%",
            advice="The signal is not linear in the exposure: let the laser warm up.",
            prerequisites=_FMT_ORDER[:1],
        ),
        Routine(
            name="axis",
            title="Rotation axis and pixel size",
            purpose="Converts pixels to millimetres, from the block's outline.",
            run=fmt.calibrate_axis,
            unit="mm",
            advice="The outline does not match a rigidly mounted cylinder: secure the block.",
            prerequisites=_FMT_ORDER[:2],
        ),
        Routine(
            name="spot",
            title="Laser spot",
            purpose="Finds where the beam hits the sample, from the light that a thin rod transmits.",
            run=fmt.calibrate_spot,
            unit="%",
            advice="The transmitted light does not match the rod: check that it is centred.",
            prerequisites=_FMT_ORDER[:4],
        ),
        Routine(
            name="bleed",
            title="Filter bleed-through",
            purpose="Measures the laser light that passes the emission filter, using the blank block.",
            run=fmt.calibrate_bleed,
            unit="times the expected",
            advice="The block fluoresces: remove the dye from it.",
            prerequisites=_FMT_ORDER[:5],
        ),
        Routine(
            name="crosstalk",
            title="Cross-talk between dyes",
            purpose="Measures each dye's signal in the other dyes' channels, from the blank block and a tube of each.",
            run=fmt.calibrate_crosstalk,
            unit="times the expected",
            advice="The blank block fluoresces: remove the dye from it.",
            prerequisites=_FMT_ORDER,
        ),
        Routine(
            name="dye",
            title="Dilution series",
            purpose="Converts results to picomoles of one probe, from tubes of known amounts.",
            run=fmt.calibrate_dye,
            unit="%",
            advice="A tube is wrongly filled, too dilute to measure, or so concentrated that it quenches.",
            prerequisites=_FMT_ORDER,
            inputs=fmt.DyeInputs,
        ),
        Routine(
            name="reference",
            title="QC reference",
            purpose="Records the QC phantom while the rig is known to be good.",
            run=fmt.record_reference,
            unit="%",
            advice="The fluorescence does not match a single target: check the phantom.",
            prerequisites=_FMT_ORDER,
        ),
    ),
    "pat": (
        Routine(
            name="ring",
            title="Elements and time zero",
            purpose="Finds each element's position, delay, gain and polarity, and the impulse response, "
            "from a point source.",
            run=pat.calibrate_ring,
            unit="ns",
            advice="The source moved or is not a point, or the bath's temperature changed.",
            inputs=pat.RingInputs,
        ),
        Routine(
            name="reference",
            title="QC reference",
            purpose="Records the point source while the rig is known to be good.",
            run=pat.record_reference,
            unit="%",
            advice="The source is too weak, or is not a point.",
            prerequisites=("ring",),
        ),
    ),
}


def select_routines(profile: Profile, names: Iterable[str] = ()) -> list[Routine]:
    """Return the routines in `names`, or all that the rig supports, in dependency order."""
    routines = {routine.name: routine for routine in _ROUTINES[profile.modality]}
    supported_names = {status.name for status in list_calibration_statuses(profile)}
    requested_names = [name.lower() for name in names]
    for name in requested_names:
        if name not in routines:
            modality = profile.modality.upper()
            raise InputError(f"'{name}' is not a routine for {modality} rigs; choose from {', '.join(routines)}.")
        if name not in supported_names:
            requirement = "dyes" if name == "crosstalk" else "a backlight"
            raise InputError(f"The routine '{name}' needs {requirement}, and this rig's profile has none.")
    return [routine for name, routine in routines.items() if name in (requested_names or supported_names)]


def plan_routines(
    profile: Profile, names: Sequence[str], inputs: Mapping[str, Any]
) -> list[tuple[Routine, Record | None]]:
    """Pair each selected routine with its validated `inputs`, so that bad input fails before the first one runs.

    A dilution series needs prepared tubes, so a real rig runs it only when `names` or `inputs` are provided.
    """
    plan: list[tuple[Routine, Record | None]] = []
    unused_names = set(inputs)
    for routine in select_routines(profile, names):
        if routine.name == "dye" and not (names or inputs or profile.simulated):
            continue
        routine_inputs = None
        if routine.inputs:
            field_names = inputs.keys() & routine.inputs.model_fields
            routine_inputs = routine.inputs.parse({name: inputs[name] for name in field_names})
            unused_names -= field_names
        plan.append((routine, routine_inputs))
    if unused_names:
        raise InputError(f"None of these routines takes {', '.join(sorted(unused_names))}.")
    return plan
