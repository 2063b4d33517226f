"""From a scan to a result, in two stages: a modality loads measurements, and a method inverts them.

Nothing in this package writes files. This module imports no numerical library, so `registry` imports quickly.
"""

from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol, cast

from tomoscope.core.errors import InputError
from tomoscope.reconstruction.registry import get_method

if TYPE_CHECKING:
    from tomoscope.core.options import Options
    from tomoscope.core.result import Result
    from tomoscope.core.scan import Modality, Scan

# Entries of `Result.options` that describe the data and are not settings. Each is a list with a value for each slice.
DATA_DESCRIPTIONS = ("slice_heights_mm", "averaged_pulses")


class ModalityModule(Protocol):
    """The interface of `tomoscope.reconstruction.<modality>`."""

    OPTIONS: type[Options]

    def reconstruct(self, scan: Scan, options: Any) -> Result: ...

    def prepare_reconstruction(self, scan: Scan, options: Any) -> None: ...


def import_modality_module(modality: Modality) -> ModalityModule:
    """Import the module that reconstructs scans of `modality`."""
    return cast(ModalityModule, import_module(f"{__name__}.{modality}"))


def check_options(modality: Modality, **options: Any) -> Options:
    """Validate a reconstruction's options without running it. None selects an option's default."""
    options_type = import_modality_module(modality).OPTIONS
    provided_options = {name: value for name, value in options.items() if value is not None}
    if unknown_names := sorted(provided_options.keys() - options_type.model_fields.keys()):
        raise InputError(f"{modality.upper()} scans take no option named {', '.join(unknown_names)}.")
    if "device" in provided_options:
        provided_options["device"] = str(provided_options["device"])
    validated_options = options_type.parse(provided_options)
    if validated_options.method is not None:
        get_method(validated_options.method, modality)
    return validated_options


def serialize_request(options: Options) -> dict[str, Any]:
    """Return the options that the caller provided, as JSON values."""
    return options.model_dump(mode="json", include=options.model_fields_set)


def count_input_frames(scan: Scan, frame: int) -> int:
    """Count the data frames of time point `frame`. The count rises when an interrupted scan is resumed."""
    from tomoscope.core.scan import DATA_CHANNELS
    from tomoscope.storage.slices import find_point_frames

    return sum(len(find_point_frames(scan, frame, channel)) for channel in DATA_CHANNELS)


def reconstruct(scan: Scan, method: str | None = None, projections: int | None = None, **options: Any) -> Result:
    """Reconstruct one time point of a scan. docs/python.md lists the methods and options."""
    from tomoscope.core.scan import Scan

    if not isinstance(scan, Scan):
        raise InputError("reconstruct takes an opened scan: call tomoscope.open_scan on the path first.")
    modality = scan.header.modality
    validated_options = check_options(modality, method=method, projections=projections, **options)
    input_frame_count = count_input_frames(scan, validated_options.frame)  # counted first, because a live scan grows
    result = import_modality_module(modality).reconstruct(scan, validated_options)
    request = serialize_request(validated_options)
    return replace(result, frame=validated_options.frame, request=request, input_frame_count=input_frame_count)


def prepare_reconstruction(scan: Scan, **options: Any) -> None:
    """Load and build what `reconstruct` will need, so that the work overlaps the acquisition.

    Call it when the scan starts, and again after its first data frame is stored.
    """
    modality = scan.header.modality
    import_modality_module(modality).prepare_reconstruction(scan, check_options(modality, **options))
