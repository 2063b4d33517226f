"""A reconstructed image with its grid, provenance and fit to the data."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property, partial
from typing import Any, Literal, cast

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.core.notes import Note
from tomoscope.core.record import Record
from tomoscope.core.scan import Modality

type Quantity = Literal["fluorescence_yield", "initial_pressure", "concentration", "oxygen_saturation"]
type AxisName = Literal["z", "y", "x"]

SPATIAL_AXES: tuple[AxisName, ...] = ("z", "y", "x")
PRIMARY_QUANTITIES: dict[Modality, Quantity] = {"fmt": "fluorescence_yield", "pat": "initial_pressure"}
MEASURED_HALF_HEIGHT_MM = 8.0  # in an animal, FMT measures this far above and below each laser height
# Neighbouring errors partly cancel, so the sum of the errors in a region is scaled by its volume to minus this power.
ERROR_AVERAGING_EXPONENT = 0.15
_YIELD_UNIT = "1/mm"
_DERIVED = cast(Any, None)  # the default of a field that `Result.__post_init__` derives from the other fields


class Target(Record):
    """One fluorescent target."""

    centre_xyz_mm: tuple[float, float, float]
    uncertainty_xyz_mm: tuple[float, float, float] | None = None  # half-widths of the 95% intervals
    diameter_mm: float  # of the sphere of the same volume
    size_known: bool = False  # only a known yield determines the size
    amount_mm2: float  # yield (1/mm) integrated over the volume (mm^3)
    pmol: float | None = None
    amount_interval_mm2: tuple[float, float] | None = None  # 95% interval
    pmol_interval: tuple[float, float] | None = None


class OrganAmount(Record):
    """The dye in the measured part of one label of a volume. The amounts are None if `measured_fraction` is too low."""

    label: int
    name: str
    volume_mm3: float
    measured_fraction: float
    amount_mm2: float | None = None
    amount_interval_mm2: tuple[float, float] | None = None  # 95% interval
    pmol: float | None = None
    pmol_interval: tuple[float, float] | None = None


def format_label(method: str, component: str | None) -> str:
    """Return an image's name in titles and tables, such as "ubp" or "sO2 from ubp"."""
    return f"{component} from {method}" if component else method


def _return_value[T](value: T) -> T:
    """Return `value`. With `partial`, this is a constant function that can be pickled."""
    return value


@dataclass(frozen=True, eq=False)
class Result:
    """A float32 image with the dimensions named in `axes`, which `origin_mm` and `spacing_mm` also follow.

    `modality` defaults to "fmt" for a yield in 1/mm and to "pat" for any other unit. `quantity` defaults to what
    that modality reconstructs, and `axes` to the trailing axes of (z, y, x).
    """

    image: Array
    origin_mm: tuple[float, ...]
    spacing_mm: tuple[float, ...]
    method: str
    unit: str
    options: dict[str, Any] = field(default_factory=dict)  # as resolved, with defaults filled in; JSON values
    weights_sha256: str | None = None
    targets: tuple[Target, ...] = ()
    notes: tuple[Note, ...] = ()  # automatic choices and warnings
    body: Array | None = None  # FMT: boolean mask of the voxels inside the sample
    compute_residual: Callable[[], float | None] = field(default=partial(_return_value, None), repr=False)
    compute_classical: Callable[[], Result | None] = field(default=partial(_return_value, None), repr=False)
    _: KW_ONLY
    modality: Modality = _DERIVED
    quantity: Quantity = _DERIVED
    axes: tuple[AxisName, ...] = _DERIVED
    frame: int = 0  # the time point's index in the series
    component: str | None = None  # the name of an unmixed image, such as "HbO2" or "sO2", or of an FMT dye
    request: dict[str, Any] = field(default_factory=dict)  # the arguments that the caller passed; JSON values
    measured: Array | None = None  # boolean mask of where the data support the image; None is everywhere
    input_frame_count: int | None = None  # the data frames that the time point had; None if unknown
    uncertainty: Array | None = None  # in `unit`. FMT: see `compute_total_interval`. Otherwise a standard deviation
    labels: Array | None = None  # FMT, with a labelled volume: each voxel's label, and 0 in the air
    organs: tuple[OrganAmount, ...] = ()  # one for each of those labels

    def __post_init__(self) -> None:
        set_field = partial(object.__setattr__, self)
        set_field("modality", self.modality or ("fmt" if self.unit == _YIELD_UNIT else "pat"))
        set_field("quantity", self.quantity or PRIMARY_QUANTITIES[self.modality])
        set_field("axes", self.axes or SPATIAL_AXES[-self.image.ndim :])
        set_field("notes", tuple(note if isinstance(note, Note) else Note(note) for note in self.notes))

    def __getstate__(self) -> dict[str, Any]:
        """Evaluate `residual` and `classical`, because their closures hold measurements that cannot be pickled."""
        constants = {
            "compute_residual": partial(_return_value, self.residual),
            "compute_classical": partial(_return_value, self.classical),
        }
        return vars(self) | constants

    @cached_property
    def residual(self) -> float | None:
        """The relative residual: the norm of the data that the image does not explain, over the data's norm."""
        return self.compute_residual()

    @cached_property
    def classical(self) -> Result | None:
        """For a learned image, a classical reconstruction from the same measurements."""
        return self.compute_classical()

    @property
    def label(self) -> str:
        return format_label(self.method, self.component)

    def compute_total_interval(self, mask: Array) -> tuple[float, float] | None:
        """Return the 95% interval of the yield integrated over the boolean `mask`, in mm^2, if the method gives one."""
        if self.uncertainty is None or self.quantity != "fluorescence_yield" or not mask.any():
            return None
        voxel_mm3 = float(np.prod(self.spacing_mm))
        total, error = (voxel_mm3 * float(values[mask].sum(dtype=float)) for values in (self.image, self.uncertainty))
        half_width = error * (voxel_mm3 * int(mask.sum())) ** -ERROR_AVERAGING_EXPONENT
        lower_bound = total - half_width
        return lower_bound if self.image.min() < 0 else max(
            lower_bound, 0.0
        ), total + half_width  # a difference can be negative

    def axes_mm(self) -> list[Array]:
        """Return the voxel centres along each axis."""
        dimensions = zip(self.origin_mm, self.spacing_mm, self.image.shape, strict=True)
        return [origin + spacing * np.arange(size) for origin, spacing, size in dimensions]
