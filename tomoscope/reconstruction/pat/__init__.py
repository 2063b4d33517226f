"""PAT reconstruction: load the measurements, select a method and run it."""

from dataclasses import replace

import numpy as np

from tomoscope.core.errors import InputError
from tomoscope.core.notes import Note
from tomoscope.core.result import Result
from tomoscope.core.scan import Scan
from tomoscope.pat.classical import autofocus
from tomoscope.pat.projector import PathAxis, PixelGrid, Projector
from tomoscope.pat.view import ArrayView
from tomoscope.reconstruction.pat.measurements import PatMeasurements, load_measurements
from tomoscope.reconstruction.pat.options import PatOptions
from tomoscope.reconstruction.pat.stacks import reconstruct_slices
from tomoscope.reconstruction.registry import Method, get_method, list_methods

OPTIONS = PatOptions

_DEFAULT_NETWORK = "pa-gan"
# The range that the networks were trained for.
_MIN_ELEMENT_COUNT = 6
_MIN_COVERAGE_DEG = 150


def prepare_reconstruction(scan: Scan, options: PatOptions) -> None:
    """Load the projection kernels and, if it may be needed, the network."""
    projector = Projector(np.ones((1, 3)), PixelGrid(2, 1.0), PathAxis(0.0, 1.0, 4))
    projector.forward(projector.adjoint(np.zeros((1, 4))))
    if options.sound_speed_m_s is None:
        from tomoscope.pat.classical import outline  # slow to import, and the default two-speed check needs it

        for channel_count in (autofocus.CHANNEL_COUNT, outline.CHANNEL_COUNT):  # the kernel is compiled for each
            projector.adjoint(np.zeros((1, 4, channel_count)))
    may_be_sparse = options.projections or getattr(scan.header.protocol, "projections", None)
    method_name = options.method or (_DEFAULT_NETWORK if may_be_sparse else None)
    if method_name and get_method(method_name).is_learned:
        from tomoscope.reconstruction.pat.learned import load_network

        load_network(method_name, options.weights, options.device)


def reconstruct(scan: Scan, options: PatOptions) -> Result:
    """Reconstruct one time point at one wavelength: an image, or a volume if the scan is a stack."""

    def reconstruct_slice(slice_options: PatOptions) -> dict[str, Result]:
        return {"pressure": reconstruct_measurements(load_measurements(scan, slice_options), slice_options)}

    return reconstruct_slices(scan, options, reconstruct_slice)["pressure"]


def reconstruct_measurements(measurements: PatMeasurements, options: PatOptions) -> Result:
    """Run the requested method, or the default one, on the measurements of one slice."""
    method, method_notes = _select_method(measurements, options)
    measurements = replace(measurements, notes=(*measurements.notes, *method_notes))
    return method.load_function()(measurements, options.model_copy(update={"method": method.name}))


def find_network_limitation(view: ArrayView) -> str | None:
    """Return the reason that `view` is outside the networks' training range, or None if it is inside."""
    if view.array.circle is None:
        return "the elements do not lie on a ring or an arc"
    if view.array.coverage_deg < _MIN_COVERAGE_DEG:
        return f"the elements span {view.array.coverage_deg:.0f} degrees, and it needs {_MIN_COVERAGE_DEG}"
    if len(view.used_elements) < _MIN_ELEMENT_COUNT:
        return f"it needs {_MIN_ELEMENT_COUNT} working elements, and there are {len(view.used_elements)}"
    return None


def _select_method(measurements: PatMeasurements, options: PatOptions) -> tuple[Method, list[Note]]:
    """Return the requested method, or the default for these measurements, with notes on the selection."""
    limitation = find_network_limitation(measurements.view)
    notes = []
    if options.method is not None:
        method = get_method(options.method)
    elif not measurements.is_sparse:
        method = get_method("ubp")
    elif limitation is None:
        method = get_method(_DEFAULT_NETWORK)
    else:
        method = get_method("interpolate" if measurements.is_ordered else "ubp")
        text = f"The method is {method.name} in place of PA-GAN, because {limitation}."
        notes.append(Note(text, "method_substituted"))

    if method.is_learned and limitation:
        classical_names = ", ".join(other.name for other in list_methods("pat") if not other.is_learned)
        raise InputError(f"{method.name} cannot be used, because {limitation}; choose from {classical_names}.")
    if options.weights and not method.is_learned:
        notes.append(Note(f"The weights are not used by {method.name}."))
    return method, notes
