"""The `map-pgan` method, which selects its generator by the sample and the data.

A phantom gets the generator for compact targets, and an animal the one for distributed dye. If that one shows that an
animal's dye is all in a few implants, the compact generator runs too, because its fit locates them more accurately.
"""

from dataclasses import replace
from functools import partial

from tomoscope.core.notes import Note
from tomoscope.core.result import Result
from tomoscope.models.map_pgan import Generator
from tomoscope.reconstruction.fmt.classical import reconstruct_l1
from tomoscope.reconstruction.fmt.compact_targets import TargetEstimate, estimate_targets
from tomoscope.reconstruction.fmt.distributed import estimate_distribution
from tomoscope.reconstruction.fmt.implants import has_implants, may_have_implants
from tomoscope.reconstruction.fmt.measurements import FmtMeasurements
from tomoscope.reconstruction.fmt.networks import ANIMAL_NETWORK, COMPACT_NETWORK, MapPganNetwork, load_network
from tomoscope.reconstruction.fmt.options import FmtOptions
from tomoscope.reconstruction.fmt.results import build_result

_METHOD = "map-pgan"
_MAX_REDUCED_CHI_SQUARED = 2.0


def select_network(options: FmtOptions, is_animal: bool) -> MapPganNetwork:
    """Return the network that runs first: that of `options.weights`, or else the bundled one for the sample."""
    is_distributed = is_animal and options.yield_per_mm is None  # a known yield describes compact targets
    return load_network(options.weights, options.device, ANIMAL_NETWORK if is_distributed else COMPACT_NETWORK)


def reconstruct_map_pgan(measurements: FmtMeasurements, options: FmtOptions) -> Result:
    """Reconstruct with a trained generator. A classical image is computed on first use, for comparison."""
    network = select_network(options, measurements.body.is_animal)
    violation = network.find_range_violation(measurements)
    if isinstance(network.generator, Generator):
        result = _build_compact_result(measurements, options, _estimate_compact_targets(measurements, options, network))
    else:
        estimate = estimate_distribution(measurements, network.generator, options.device)
        implant_result = None
        if options.weights is None and may_have_implants(estimate):
            compact_network = load_network(None, options.device)
            compact = _estimate_compact_targets(measurements, options, compact_network)
            if has_implants(estimate, compact):
                implant_result, network = _build_compact_result(measurements, options, compact), compact_network
        result = implant_result or estimate.build_result(options, _METHOD)
    notes = (Note(f"MAP-PGAN was not trained for {violation}."),) if violation else ()
    return replace(result, weights_sha256=network.sha256, notes=(*result.notes, *notes))


def _estimate_compact_targets(
    measurements: FmtMeasurements, options: FmtOptions, network: MapPganNetwork
) -> TargetEstimate:
    assert isinstance(network.generator, Generator)
    return estimate_targets(
        measurements.problem,
        network.generator,
        options.yield_per_mm,
        fitted_body=measurements.fitted_body,
        is_animal=measurements.body.is_animal,
    )


def _build_compact_result(measurements: FmtMeasurements, options: FmtOptions, estimate: TargetEstimate) -> Result:
    result = build_result(
        measurements, options, _METHOD, estimate.image, estimate.grid, estimate.targets, estimate.uncertainty
    )
    notes = list(result.notes)
    if estimate.spots.error_model.background_std:
        notes.append(Note("A diffuse background was found. It is in the image, and not in the targets' amounts."))
    if estimate.spots.chi_squared > _MAX_REDUCED_CHI_SQUARED * len(measurements.problem.ratios):
        notes.append(
            Note("A few compact targets explain these readings poorly: check the sample, and the classical image.")
        )
    return replace(result, notes=tuple(notes), compute_classical=partial(reconstruct_l1, measurements, options))
