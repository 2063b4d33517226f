"""The reconstruction methods. Importing this module imports none of them.

To add a method, write a function `(measurements, options) -> Result` and add an entry to `_METHODS`.
"""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from tomoscope.core.errors import InputError

if TYPE_CHECKING:
    from tomoscope.core.result import Result
    from tomoscope.core.scan import Modality


@dataclass(frozen=True)
class Method:
    """One reconstruction method of one modality."""

    name: str  # the value of the `method` option; unique across modalities
    modality: Modality
    title: str  # for menus and headings
    description: str  # completes "Images were reconstructed by ..."
    entry_point: str  # "module:function"
    is_learned: bool = False

    def load_function(self) -> Callable[[Any, Any], Result]:
        """Import the function `(measurements, options) -> Result`."""
        return cast("Callable[[Any, Any], Result]", pkgutil.resolve_name(self.entry_point))


_METHODS = (
    Method(
        name="map-pgan",
        modality="fmt",
        title="MAP-PGAN",
        description="MAP-PGAN, a trained network",
        entry_point="tomoscope.reconstruction.fmt.map_pgan:reconstruct_map_pgan",
        is_learned=True,
    ),
    Method(
        name="bayes",
        modality="fmt",
        title="Bayesian",
        description="Bayesian inversion with a smooth log-normal prior",
        entry_point="tomoscope.reconstruction.fmt.distributed:reconstruct_bayes",
    ),
    Method(
        name="l2",
        modality="fmt",
        title="L2",
        description="Tikhonov (L2) regularisation",
        entry_point="tomoscope.reconstruction.fmt.classical:reconstruct_l2",
    ),
    Method(
        name="l1",
        modality="fmt",
        title="L1",
        description="sparsity (L1) regularisation",
        entry_point="tomoscope.reconstruction.fmt.classical:reconstruct_l1",
    ),
    Method(
        name="l0",
        modality="fmt",
        title="L0",
        description="sparsity (L0) regularisation",
        entry_point="tomoscope.reconstruction.fmt.classical:reconstruct_l0",
    ),
    Method(
        name="pa-gan",
        modality="pat",
        title="PA-GAN",
        description="PA-GAN, a trained network",
        entry_point="tomoscope.reconstruction.pat.learned:reconstruct_with_network",
        is_learned=True,
    ),
    Method(
        name="ubp",
        modality="pat",
        title="Back-projection",
        description="universal back-projection",
        entry_point="tomoscope.reconstruction.pat.classical:reconstruct_ubp",
    ),
    Method(
        name="interpolate",
        modality="pat",
        title="Interpolated",
        description="back-projection after interpolating the missing elements",
        entry_point="tomoscope.reconstruction.pat.classical:reconstruct_interpolated",
    ),
    Method(
        name="model-based",
        modality="pat",
        title="Model-based",
        description="iterative model-based inversion",
        entry_point="tomoscope.reconstruction.pat.classical:reconstruct_model_based",
    ),
    Method(
        name="unet",
        modality="pat",
        title="U-Net",
        description="a trained U-Net",
        entry_point="tomoscope.reconstruction.pat.learned:reconstruct_with_network",
        is_learned=True,
    ),
    Method(
        name="fd-unet",
        modality="pat",
        title="FD U-Net",
        description="a trained fully dense U-Net",
        entry_point="tomoscope.reconstruction.pat.learned:reconstruct_with_network",
        is_learned=True,
    ),
)


def list_methods(modality: Modality | None = None) -> tuple[Method, ...]:
    """Return the methods of `modality`, or of all modalities, in menu order."""
    return tuple(method for method in _METHODS if modality in (None, method.modality))


def get_method(name: str, modality: Modality | None = None) -> Method:
    """Return the method called `name`. Raise `InputError` if there is none, or if it is not for `modality`."""
    methods = {method.name: method for method in list_methods(modality)}
    if name not in methods:
        scope = f" for {modality.upper()} scans" if modality else ""
        raise InputError(f"{name!r} is not a method{scope}; choose from {', '.join(methods)}.")
    return methods[name]
