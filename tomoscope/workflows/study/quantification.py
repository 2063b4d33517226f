"""Applies baseline subtraction, dye calibration and dose normalisation to a reconstruction."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tomoscope.analysis.rois import Roi, RoiStatistics, compute_roi_statistics
from tomoscope.core.instrument.calibration import convert_to_picomoles
from tomoscope.core.parsing.quantities import normalise_label
from tomoscope.core.result import OrganAmount, Result, Target
from tomoscope.core.scan import Scan
from tomoscope.workflows.study.baseline import apply_baseline
from tomoscope.workflows.study.design import AnimalHistory, ScanDesign, load_animal_history, resolve_design_sample


@dataclass(frozen=True)
class Quantification:
    """The parameters of a scan's ROI statistics, other than its image and its ROIs."""

    scan: Scan
    baseline: ScanDesign | None
    pmol_per_mm2: float | None
    dose_pmol: float | None
    time_zero_s: float | None  # the injection, in seconds from the scan's start

    def prepare_result(self, result: Result) -> Result:
        """Subtract the baseline, and convert the amounts of targets and organs with the current probe."""
        if result.modality != "fmt":
            return result
        result = apply_baseline(self.scan, result, self.baseline)
        targets, organs = (
            tuple(map(self._convert_amount, result.targets)),
            tuple(map(self._convert_amount, result.organs)),
        )
        is_unchanged = (targets, organs) == (result.targets, result.organs)
        return result if is_unchanged else replace(result, targets=targets, organs=organs)

    def measure_prepared(self, result: Result, rois: Sequence[Roi]) -> list[RoiStatistics]:
        return compute_roi_statistics(result, rois, self.pmol_per_mm2, self.dose_pmol)

    def _convert_amount[Region: (Target, OrganAmount)](self, region: Region) -> Region:
        factor, interval = self.pmol_per_mm2, region.amount_interval_mm2
        if factor is None or region.amount_mm2 is None:
            return region.model_copy(update={"pmol": None, "pmol_interval": None})
        pmol_interval = interval and (factor * interval[0], factor * interval[1])
        return region.model_copy(update={"pmol": factor * region.amount_mm2, "pmol_interval": pmol_interval})


def load_quantification(
    scan: Scan, result: Result, *, subtract_baseline: bool = True, history: AnimalHistory | None = None
) -> Quantification:
    """Look up the scan's baseline, dose and time of injection in `history`, by default `load_animal_history`."""
    history = history or load_animal_history(scan)
    pmol_per_mm2 = dose_pmol = baseline = None
    if result.quantity == "fluorescence_yield":
        dosed_probe = history.resolve_sample(scan.path).probe
        probe = (result.component or resolve_design_sample(scan, result).probe or dosed_probe).strip()
        pmol_per_mm2 = convert_to_picomoles(1.0, scan.header.calibration, probe) if probe else None
        if normalise_label(dosed_probe or probe) == normalise_label(probe):  # a dose applies only to its own dye
            dose_pmol = history.compute_dose_pmol(scan.path)
        baseline = history.find_baseline(scan.path) if subtract_baseline else None
    return Quantification(scan, baseline, pmol_per_mm2, dose_pmol, history.compute_injection_s(scan.path))


def prepare_result(scan: Scan, result: Result, *, subtract_baseline: bool = True) -> Result:
    """Return the image to show, export and measure. It is not for storage. The operation is idempotent.

    An animal's FMT image has its registered baseline subtracted, or else a note that it includes autofluorescence.
    """
    if result.modality != "fmt":
        return result
    return load_quantification(scan, result, subtract_baseline=subtract_baseline).prepare_result(result)


def get_time_zero_s(scan: Scan) -> float | None:
    """Return the time of injection in seconds from the scan's start, or None if it is not known."""
    return load_animal_history(scan).compute_injection_s(scan.path)
