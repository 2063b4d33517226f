"""The first stage of an FMT reconstruction: from a scan to the measurements that every method takes."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial

import numpy as np

from tomoscope.core.errors import InputError
from tomoscope.core.instrument.calibration import Calibration
from tomoscope.core.notes import Note
from tomoscope.core.sample import Sample
from tomoscope.core.scan import Scan
from tomoscope.fmt.forward.body import Body
from tomoscope.fmt.forward.body_factory import StageLabels, select_dye
from tomoscope.fmt.forward.fem import MeshedBody
from tomoscope.fmt.inverse.absorption import fit_absorption_map, has_unknown_organs
from tomoscope.fmt.inverse.crosstalk import remove_crosstalk
from tomoscope.fmt.inverse.operator import get_operator
from tomoscope.fmt.inverse.problem import InverseProblem
from tomoscope.fmt.readings import Readings
from tomoscope.reconstruction.fmt.attenuation import apply_measured_attenuation
from tomoscope.reconstruction.fmt.body import check_cylinder_width, load_body, load_labels, resolve_sample
from tomoscope.reconstruction.fmt.options import FmtOptions
from tomoscope.reconstruction.fmt.readings import load_readings

_MAX_BORN_RATIO = 1.0  # a dye emits less light than excites it


@dataclass(frozen=True, eq=False)
class FmtMeasurements:
    """One time point's calibrated readings, and the body that they were measured on.

    `fitted_body` and `problem` take seconds to build for a new body, so they are built on first use.
    """

    sample: Sample  # as specified; with attenuation="measured", `body` has the measured absorption instead
    body: Body
    readings: Readings
    calibration: Calibration | None = None
    notes: tuple[Note, ...] = ()
    # For a later time point, loads the first one's readings.
    load_reference_readings: Callable[[], Readings] | None = field(default=None, repr=False)
    load_labels: Callable[[], StageLabels | None] = field(default=lambda: None, repr=False)
    dye: str | None = None  # in a scan with dyes, the one that `sample` and `readings` describe

    @cached_property
    def labels(self) -> StageLabels | None:
        """The labels of the sample's volume on the stage, or None without a volume."""
        return self.load_labels()

    @cached_property
    def projection_count(self) -> int:
        """The number of stage angles at each height."""
        return int(self.readings.compute_projection_indices().max() + 1)

    @property
    def has_relative_scale(self) -> bool:
        """Whether the two channels are in different units, so that amounts have no absolute scale."""
        return any(note.code == "relative_scale" for note in self.notes)

    @cached_property
    def fitted_body(self) -> MeshedBody | None:
        """The body with an absorption map fitted to the excitation, or None for a phantom or listed tissues.

        A series uses the map of its first time point, so that its values are comparable.
        """
        if not has_unknown_organs(self.body):
            return None
        readings = self.readings
        if self.load_reference_readings is not None:
            with suppress(InputError):
                readings = self.load_reference_readings()
        table = np.c_[readings.sources_mm, readings.detectors_mm, readings.excitation]
        return _fit_absorption(self.body, table.tobytes())

    @cached_property
    def problem(self) -> InverseProblem:
        """The linear inverse problem for the Born ratios."""
        readings = self.readings
        operator = get_operator(self.fitted_body or self.body, readings.sources_mm, readings.detectors_mm)
        return InverseProblem.from_readings(operator, readings.excitation, readings.fluorescence)


def load_measurements(scan: Scan, options: FmtOptions) -> FmtMeasurements:
    """Read time point `options.frame` of `scan`, for `options.dye`."""
    dye = scan.header.resolve_dye(options.dye)
    specified_sample = resolve_sample(scan.header.sample, options.sample)
    sample = select_dye(specified_sample, dye)
    body, notes = _load_dye_body(scan, specified_sample, options, dye)
    readings, readings_notes = load_readings(scan, body, options.frame, options.projections, dye)
    notes += readings_notes + check_cylinder_width(scan, sample)
    if dye and len(scan.header.dyes) > 1:
        readings, crosstalk_notes = _separate_dye(scan, specified_sample, options, dye, readings)
        notes = tuple(dict.fromkeys(notes + crosstalk_notes))
    if np.median(readings.fluorescence / readings.excitation) > _MAX_BORN_RATIO:
        message = "The fluorescence exceeds the excitation, so they are not in one unit: amounts are only relative."
        notes += (Note(message, "relative_scale"),)

    def load_first_readings() -> Readings:
        return load_readings(scan, body, 0, options.projections, dye)[0]

    reference_loader = load_first_readings if options.frame else None
    label_loader = partial(load_labels, scan, sample)
    return FmtMeasurements(sample, body, readings, scan.header.calibration, notes, reference_loader, label_loader, dye)


def _load_dye_body(scan: Scan, sample: Sample, options: FmtOptions, dye: str | None) -> tuple[Body, tuple[Note, ...]]:
    """Return the body with the optics at the wavelength of `dye`."""
    sample = select_dye(sample, dye)
    if options.attenuation != "measured":
        return load_body(scan, sample)
    sample, attenuation_note = apply_measured_attenuation(scan, sample, dye)
    body, notes = load_body(scan, sample)
    return body, (attenuation_note, *notes)


def _separate_dye(
    scan: Scan, sample: Sample, options: FmtOptions, dye: str, readings: Readings
) -> tuple[Readings, tuple[Note, ...]]:
    """Remove the other dyes' signal from `readings`, which are those of the channel of `dye`."""
    dyes, calibration = scan.header.dyes, scan.header.calibration
    crosstalk = calibration.crosstalk if calibration else None
    notes: tuple[Note, ...] = ()
    if missing_dyes := [name for name in dyes if not crosstalk or name not in crosstalk.fractions]:
        message = f"The cross-talk of {', '.join(missing_dyes)} is not calibrated, so it was not removed."
        notes += (Note(message, "calibration_due"),)
    if crosstalk is None:
        return readings, notes
    bodies, channels = [_load_dye_body(scan, sample, options, name)[0] for name in dyes], []
    for name, body in zip(dyes, bodies, strict=True):
        channel, channel_notes = (
            (readings, ()) if name == dye else load_readings(scan, body, options.frame, options.projections, name)
        )
        channels.append(channel)
        notes += channel_notes
    return remove_crosstalk(channels, bodies, crosstalk.build_mixing_matrix(dyes))[dyes.index(dye)], notes


@lru_cache(maxsize=2)
def _fit_absorption(body: MeshedBody, table_bytes: bytes) -> MeshedBody:
    """Fit the absorption map. `table_bytes` is a hashable (readings, 7) table of source, detector and excitation."""
    sources_mm, detectors_mm, excitation = np.hsplit(np.frombuffer(table_bytes).reshape(-1, 7), [3, 6])
    return fit_absorption_map(body, sources_mm, detectors_mm, excitation[:, 0])
