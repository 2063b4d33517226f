"""FMT reconstruction: load the measurements, select a method, and run it."""

from dataclasses import replace

import numpy as np

from tomoscope.core.channels import EXCITATION, FLUORESCENCE
from tomoscope.core.notes import Note
from tomoscope.core.protocol import FmtProtocol
from tomoscope.core.result import Result
from tomoscope.core.scan import Scan
from tomoscope.fmt.forward.body import Body
from tomoscope.fmt.forward.body_factory import select_dye
from tomoscope.fmt.forward.camera import get_camera_view
from tomoscope.fmt.inverse.operator import ForwardOperator, get_operator
from tomoscope.fmt.readings import Readings, select_projection_indices
from tomoscope.reconstruction.fmt.body import load_body, resolve_sample
from tomoscope.reconstruction.fmt.measurements import FmtMeasurements, load_measurements
from tomoscope.reconstruction.fmt.options import FmtOptions
from tomoscope.reconstruction.fmt.readings import get_view_geometry
from tomoscope.reconstruction.registry import Method, get_method

OPTIONS = FmtOptions

_DEFAULT_METHOD = "map-pgan"
_FALLBACK_METHODS = ("l0", "bayes")  # the default outside the training range, for a phantom and for an animal
_NETWORK_OPTIONS = ("yield_per_mm", "weights")


def reconstruct(scan: Scan, options: FmtOptions) -> Result:
    """Reconstruct time point `options.frame` of `scan`."""
    measurements = load_measurements(scan, options)
    method, notes = select_method(measurements, options)
    if not method.is_learned:
        unused_names = (name for name in _NETWORK_OPTIONS if getattr(options, name) is not None)
        notes += tuple(Note(f"{name} is not used by {method.name}.") for name in unused_names)
    return method.load_function()(replace(measurements, notes=measurements.notes + notes), options)


def select_method(measurements: FmtMeasurements, options: FmtOptions) -> tuple[Method, tuple[Note, ...]]:
    """Return the requested method, or else the default for `measurements`, with a note if that is the fallback."""
    if options.method is not None:
        return get_method(options.method, "fmt"), ()
    from tomoscope.reconstruction.fmt.map_pgan import select_network  # imports torch

    is_animal = measurements.body.is_animal
    if violation := select_network(options, is_animal).find_range_violation(measurements):
        message = f"MAP-PGAN was not trained for {violation}, so {_FALLBACK_METHODS[is_animal]} was used."
        return get_method(_FALLBACK_METHODS[is_animal]), (Note(message, "method_substituted"),)
    return get_method(_DEFAULT_METHOD), ()


def prepare_reconstruction(scan: Scan, options: FmtOptions) -> None:
    """Load the network and, once frames are stored, fit the surface and build and warm up a phantom's operator."""
    sample = select_dye(resolve_sample(scan.header.sample, options.sample), scan.header.resolve_dye(options.dye))
    body = load_body(scan, sample)[0] if scan.frame_count else None  # the silhouettes precede the first data frame
    generator = None
    if get_method(options.method or _DEFAULT_METHOD).is_learned:
        from tomoscope.reconstruction.fmt.map_pgan import select_network  # imports torch

        generator = select_network(options, body.is_animal if body else sample.shape != "cylinder").generator
    if body is None or body.is_animal or not isinstance(scan.header.protocol, FmtProtocol):
        return  # an animal's operator depends on its excitation frames
    operator = _build_planned_operator(scan, scan.header.protocol, body, options)
    if generator is not None:
        from tomoscope.reconstruction.fmt.compact_targets import warm_up_generator

        warm_up_generator(operator, generator)


def _build_planned_operator(scan: Scan, protocol: FmtProtocol, body: Body, options: FmtOptions) -> ForwardOperator:
    """Build and cache the operator for the protocol's heights and angles."""
    image_shape = scan.read(EXCITATION if scan.records(EXCITATION) else FLUORESCENCE, 0).shape
    planned_deg = np.array(protocol.angles_deg)
    projection_count = min(options.projections or len(planned_deg), len(planned_deg))
    angles_deg = planned_deg[select_projection_indices(len(planned_deg), projection_count)]
    geometries = [get_view_geometry(scan.header, height_mm) for height_mm in protocol.heights_mm or [None]]
    pairs_mm = np.concatenate(
        [
            get_camera_view(body, geometry, float(angle), image_shape).pairs
            for geometry in geometries
            for angle in angles_deg
        ]
    )
    readings = Readings.from_table(np.c_[pairs_mm, np.ones((len(pairs_mm), 2))])  # sorts the pairs as a scan's are
    return get_operator(body, readings.sources_mm, readings.detectors_mm)
