"""Reconciles a TIFF stack's own axes and channel names with those of a layout."""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import accumulate, permutations
from operator import mul

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.core.channels import EXCITATION, FLUORESCENCE
from tomoscope.core.errors import InputError
from tomoscope.core.notes import Note
from tomoscope.storage.importers.tiff.planes import CHANNEL_AXIS, TIME_AXIS, Dimension, PlaneStack

# In order of precedence, so that "fluorescence (ex 740)" is fluorescence.
_CHANNEL_NAME_PATTERNS = (
    (FLUORESCENCE, re.compile(r"fluo|emiss")),
    (EXCITATION, re.compile(r"excit|intrinsic|(?<![a-z])exc?(?![a-z])")),
    (FLUORESCENCE, re.compile(r"(?<![a-z])(em|fl)(?![a-z])")),
)

type _AxisOrder = tuple[str, ...]


def resolve_channel_order(stack: PlaneStack, layout_order: Sequence[str]) -> tuple[tuple[str, ...], tuple[Note, ...]]:
    """Return the order of the two channels in `stack`. The file's channel names override `layout_order`."""
    identified_channels = tuple(_identify_channel(name) for name in stack.channel_names)
    if any(identified_channels) and len(identified_channels) != 2:
        raise InputError(
            f"{stack.path} has the channels {', '.join(stack.channel_names)}, where exactly two are expected: "
            "excitation and fluorescence."
        )
    orders = list(permutations((EXCITATION, FLUORESCENCE)))
    matches = [
        order
        for order in orders
        if all(actual in (None, expected) for actual, expected in zip(identified_channels, order, strict=False))
    ]
    if len(matches) != 1:
        if tuple(layout_order) not in orders:
            raise InputError(
                f"{stack.path} must hold both channels: give their order, as channels: [excitation, fluorescence]."
            )
        return tuple(layout_order), ()
    if not layout_order or tuple(layout_order) == matches[0]:
        return matches[0], ()
    message = (
        f"{stack.path.name} names its channels {', '.join(stack.channel_names)}, so channels: "
        f"[{', '.join(matches[0])}] was used instead of the layout's order."
    )
    return matches[0], (Note(message, "setting_corrected"),)


def _identify_channel(name: str) -> str | None:
    return next((channel for channel, pattern in _CHANNEL_NAME_PATTERNS if pattern.search(name.lower())), None)


def resolve_plane_indices(
    stack: PlaneStack, point_sizes: Mapping[str, int], layout_axes: Sequence[str]
) -> tuple[Array, tuple[Note, ...]]:
    """Return the plane indices with shape (frames, *point_sizes.values()), and a note if `layout_axes` was corrected.

    `point_sizes` gives the length of each axis within one time point.
    """
    plane_count, planes_per_point = len(stack.planes), math.prod(point_sizes.values())
    if plane_count % planes_per_point:
        raise InputError(
            f"{stack.path} has {plane_count} pages, but each time point of this layout takes {planes_per_point}."
        )
    sizes = {"frames": plane_count // planes_per_point, **point_sizes}
    layout_order = tuple(axis for axis in layout_axes if sizes[axis] > 1)
    order = _select_order(stack, sizes, layout_order)
    notes = []
    if layout_axes and order != layout_order:
        message = (
            f"{stack.path.name} has the axes {_format_dimensions(stack)}, so axes: [{', '.join(order)}] was used "
            f"instead of the layout's [{', '.join(layout_axes)}]."
        )
        notes.append(Note(message, "setting_corrected"))
    order += tuple(axis for axis in sizes if axis not in order)
    indices = np.arange(plane_count).reshape([sizes[axis] for axis in order])
    return indices.transpose([order.index(axis) for axis in sizes]), tuple(notes)


def _select_order(stack: PlaneStack, sizes: Mapping[str, int], layout_order: _AxisOrder) -> _AxisOrder:
    """Return the order, slowest first, of the axes longer than 1."""
    non_singleton_axes = [axis for axis, size in sizes.items() if size > 1]
    orders = [order for order in permutations(non_singleton_axes) if _is_compatible(order, sizes, stack.dimensions)]
    if not orders:
        expected = " x ".join(f"{sizes[axis]} {axis}" for axis in non_singleton_axes)
        raise InputError(
            f"{stack.path} has the axes {_format_dimensions(stack)}, which do not match the layout's {expected}: "
            "check angles_deg."
        )
    # Programs also store projections along T or C, so a code is used only if the lengths match.
    for code, axis in ((CHANNEL_AXIS, "channels"), (TIME_AXIS, "frames")):
        orders = [order for order in orders if _is_aligned(order, axis, sizes, stack.dimensions, code)] or orders
    if layout_order in orders:
        return layout_order
    if len(orders) > 1:  # the file may fix the channel axis only, and leave the other axes to the layout
        other_axes = [axis for axis in layout_order if axis != "channels"]
        orders = [order for order in orders if [axis for axis in order if axis != "channels"] == other_axes]
    if len(orders) != 1:
        raise InputError(
            f"The {len(stack.planes)} pages of {stack.path} could be in several orders: give the layout's axes, "
            f"slowest first, such as axes: [{', '.join(non_singleton_axes)}]."
        )
    return orders[0]


def _is_compatible(order: _AxisOrder, sizes: Mapping[str, int], dimensions: Sequence[Dimension]) -> bool:
    """Whether the file's dimensions result from merging adjacent axes of `order`, or from splitting its frames."""
    boundaries = [1, *accumulate((sizes[axis] for axis in order), mul)]
    frames_index = order.index("frames") if "frames" in order else None
    return all(
        boundary in boundaries
        or (
            frames_index is not None
            and boundary % boundaries[frames_index] == 0
            and boundaries[frames_index + 1] % boundary == 0
        )
        for boundary in accumulate((dimension.size for dimension in dimensions), mul)
    )


def _is_aligned(
    order: _AxisOrder, axis: str, sizes: Mapping[str, int], dimensions: Sequence[Dimension], code: str
) -> bool:
    """Whether `axis` has the same length and stride as the file's dimension `code`."""
    if axis not in order or Dimension(code, sizes[axis]) not in dimensions:
        return False
    slower_dimensions = dimensions[: dimensions.index(Dimension(code, sizes[axis]))]
    slower_axes = order[: order.index(axis)]
    return math.prod(size for _, size in slower_dimensions) == math.prod(sizes[name] for name in slower_axes)


def _format_dimensions(stack: PlaneStack) -> str:
    return ", ".join(f"{code}={size}" for code, size in stack.dimensions)
