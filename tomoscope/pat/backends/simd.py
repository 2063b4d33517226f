"""LLVM vector intrinsics for the projector's inner loops, which numba does not vectorise automatically.

All arrays are C-contiguous. Each intrinsic takes (image, traces, indices, lanes or a bound, pixel), and `indices` are
offsets into the concatenated traces. benchmarks/pat_plumbing.py has the scalar equivalents.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

TRACE_GROUP_SIZE = 4  # traces per call: one store serves four loads, and consecutive stores are independent
TILE_SIZE = 16  # pixels in an AVX-512 register
WINDOW_SIZE = 32  # samples that one two-register permute can address
_TILE_CENTRE = 5  # the pixel of a 4 x 4 tile on whose sample the window is centred
_IMAGE, _TRACES, _INDICES, _LANES = range(4)  # argument positions
_INT32, _FLOAT32 = ir.IntType(32), ir.FloatType()
_intrinsic: Callable[[Callable[..., Any]], Any] = intrinsic  # numba types it with the typing context as an argument


class _Emitter:
    """Emits LLVM IR that accesses the arguments of an intrinsic."""

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        self._context = context
        self._builder = builder
        self._types = signature.args
        self._arguments = arguments

    def _get_array(self, position: int) -> Any:
        return self._context.make_array(self._types[position])(self._context, self._builder, self._arguments[position])

    def _emit_pointer(self, position: int, offset: Any, value_type: Any) -> Any:
        element_pointer = self._builder.gep(self._get_array(position).data, [offset])
        return self._builder.bitcast(element_pointer, value_type.as_pointer())

    def emit_load(self, position: int, offset: Any, value_type: Any) -> Any:
        return self._builder.load(self._emit_pointer(position, offset, value_type), align=4)

    def emit_accumulation(self, position: int, offset: Any, value: Any) -> None:
        pointer = self._emit_pointer(position, offset, value.type)
        self._builder.store(self._builder.fadd(self._builder.load(pointer, align=4), value), pointer, align=4)

    def emit_index_offsets(self) -> list[Any]:
        """Return the flat offsets of `indices[:, pixel]`."""
        row_length = self._builder.extract_value(self._get_array(_INDICES).shape, 1)
        row_starts = (self._builder.mul(row_length, row_length.type(row)) for row in range(TRACE_GROUP_SIZE))
        return [self._builder.add(row_start, self._arguments[-1]) for row_start in row_starts]

    def emit_lane_offsets(self) -> tuple[Any, Any, list[Any]]:
        """Return the vector type of a pixel, its flat offset in the image, and that of its sample in each trace."""
        builder, pixel = self._builder, self._arguments[-1]
        lane_count = len(self._types[_LANES])
        samples = [
            builder.zext(self.emit_load(_INDICES, offset, _INT32), pixel.type) for offset in self.emit_index_offsets()
        ]
        pixel_offset, *sample_offsets = (builder.mul(index, pixel.type(lane_count)) for index in (pixel, *samples))
        return ir.VectorType(_FLOAT32, lane_count), pixel_offset, sample_offsets

    def emit_pairwise_sum(self, values: list[Any]) -> Any:
        return self._builder.fadd(self._builder.fadd(*values[:2]), self._builder.fadd(*values[2:]))


@_intrinsic
def gather_pixel(_typing_context: Any, image: Any, traces: Any, indices: Any, lanes: Any, pixel: Any) -> Any:
    """Compute `image[pixel] += traces[indices[:, pixel]].sum(axis=0)` for all lanes."""

    def generate_code(*codegen_arguments: Any) -> None:
        emitter = _Emitter(*codegen_arguments)
        vector_type, pixel_offset, sample_offsets = emitter.emit_lane_offsets()
        samples = [emitter.emit_load(_TRACES, offset, vector_type) for offset in sample_offsets]
        emitter.emit_accumulation(_IMAGE, pixel_offset, emitter.emit_pairwise_sum(samples))

    return types.void(image, traces, indices, lanes, types.intp), generate_code


@_intrinsic
def scatter_pixel(_typing_context: Any, image: Any, traces: Any, indices: Any, lanes: Any, pixel: Any) -> Any:
    """Compute `traces[indices[:, pixel]] += image[pixel]` for all lanes."""

    def generate_code(*codegen_arguments: Any) -> None:
        emitter = _Emitter(*codegen_arguments)
        vector_type, pixel_offset, sample_offsets = emitter.emit_lane_offsets()
        value = emitter.emit_load(_IMAGE, pixel_offset, vector_type)
        for offset in sample_offsets:
            emitter.emit_accumulation(_TRACES, offset, value)

    return types.void(image, traces, indices, lanes, types.intp), generate_code


@_intrinsic
def gather_tile(_typing_context: Any, image: Any, traces: Any, indices: Any, max_window_start: Any, pixel: Any) -> Any:
    """Compute `gather_pixel` for the single-lane tile that starts at `pixel`, by permuting a window of each trace.

    Returns whether it did so: without AVX-512 it compiles to a constant False.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if "+avx512f" not in context.codegen().magic_tuple()[2]:
            return cgutils.false_bit
        emitter = _Emitter(context, builder, signature, arguments)
        max_start, first_pixel = arguments[3:]
        float_vector, int_vector = ir.VectorType(_FLOAT32, TILE_SIZE), ir.VectorType(_INT32, TILE_SIZE)
        permute_type = ir.FunctionType(float_vector, [float_vector, int_vector, float_vector])
        permute = cgutils.get_or_insert_function(builder.module, permute_type, "llvm.x86.avx512.vpermi2var.ps.512")
        tiles = []
        for offset in emitter.emit_index_offsets():
            centre_sample = emitter.emit_load(_INDICES, builder.add(offset, offset.type(_TILE_CENTRE)), _INT32)
            start = builder.sub(centre_sample, _INT32(WINDOW_SIZE // 2))
            start = builder.select(builder.icmp_signed("<", start, _INT32(0)), _INT32(0), start)
            start = builder.select(builder.icmp_signed(">", start, max_start), max_start, start)
            zeros = int_vector(None)
            broadcast_start = builder.shuffle_vector(builder.insert_element(zeros, start, _INT32(0)), zeros, zeros)
            lower_half = emitter.emit_load(_TRACES, start, float_vector)
            upper_half = emitter.emit_load(_TRACES, builder.add(start, _INT32(TILE_SIZE)), float_vector)
            window_indices = builder.sub(emitter.emit_load(_INDICES, offset, int_vector), broadcast_start)
            tiles.append(builder.call(permute, [lower_half, window_indices, upper_half]))
        emitter.emit_accumulation(_IMAGE, first_pixel, emitter.emit_pairwise_sum(tiles))
        return cgutils.true_bit

    return types.boolean(image, traces, indices, types.int32, types.intp), generate_code
