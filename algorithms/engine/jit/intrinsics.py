"""Processor instructions that Numba does not expose: prefetching, atomics and SIMD vectors.

A vector holds two or four numbers. The operators `+ - * / & < > >=` apply to all lanes, and
broadcast a scalar operand as NumPy does. LLVM lowers them to the instructions of the processor.

The first parameter of an `@intrinsic` is Numba's typing context, which callers do not pass.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba.extending
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from algorithms.engine.jit.compiler import IS_BOUNDS_CHECKED, inlined

intrinsic: Any = numba.extending.intrinsic
Vector = Any

_INT8, _INT32, _INT64, _FLOAT64 = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.DoubleType()
_LLVM_SCALARS = {types.float64: _FLOAT64, types.int64: _INT64, types.boolean: ir.IntType(1)}


def _get_pointer(context: Any, builder: Any, signature: Any, args: Any, item_type: Any) -> Any:
    """Emit the address of item `args[1]` in the array `args[0]`, with items of `item_type`."""
    array = cgutils.create_struct_proxy(signature.args[0])(context, builder, value=args[0])
    return builder.gep(builder.bitcast(array.data, item_type.as_pointer()), [args[1]])


def _check_bounds(length: int) -> Callable[[Any], Any]:
    """Extend NUMBA_BOUNDSCHECK to an intrinsic that accesses `array[index : index + length]`."""

    def decorate(unchecked: Any) -> Any:
        def call_checked(array: Any, index: int, *args: Any) -> Any:
            if not 0 <= index <= len(array) - length:
                raise IndexError("vector access is out of bounds")
            return unchecked(array, index, *args)

        return inlined(call_checked) if IS_BOUNDS_CHECKED else unchecked

    return decorate


def _call_llvm(builder: Any, name: str, return_type: Any, args: Any) -> Any:
    function_type = ir.FunctionType(return_type, [arg.type for arg in args])
    function = builder.module.globals.get(name) or ir.Function(builder.module, function_type, name)
    return builder.call(function, args)


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Start loading byte `offset` of `array` into the cache. An invalid offset is harmless."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _get_pointer(context, builder, signature, args, _INT8)
        read_access, max_locality, data_cache = _INT32(0), _INT32(3), _INT32(1)
        operands = [address, read_access, max_locality, data_cache]
        _call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), operands)

    return types.void(array, types.intp), emit


@_check_bounds(8)
@intrinsic
def load_word(_: Any, array: Any, index: Any) -> Any:
    """Load the eight bytes from `array[index]` on, as a little-endian integer."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _get_pointer(context, builder, signature, args, _INT8)
        return builder.load(builder.bitcast(address, _INT64.as_pointer()), align=1)

    return types.uint64(array, types.intp), emit


@intrinsic
def count_bits(_: Any, word: Any) -> Any:
    """Count the set bits of `word`."""
    return types.int64(types.int64), lambda context, builder, signature, args: builder.ctpop(*args)


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Compute `a * b + c`, fused if the processor supports it."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call_llvm(builder, "llvm.fmuladd.f64", _FLOAT64, args)

    return types.float64(types.float64, types.float64, types.float64), emit


@_check_bounds(1)
@intrinsic
def increment_atomic(_: Any, array: Any, index: Any) -> Any:
    """Add one to `array[index]` atomically, and return its previous value."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _get_pointer(context, builder, signature, args, _INT64)
        return builder.atomic_rmw("add", address, _INT64(1), "acq_rel")

    return types.int64(array, types.intp), emit


@_check_bounds(1)
@intrinsic
def load_atomic(_: Any, array: Any, index: Any) -> Any:
    """Load `array[index]` with acquire ordering."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _get_pointer(context, builder, signature, args, _INT64)
        return builder.load_atomic(address, "acquire", 8)

    return types.int64(array, types.intp), emit


class _VectorType(types.Type):
    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(f"Vector({dtype}, {width})")


def _get_llvm_type(numba_type: Any) -> Any:
    if isinstance(numba_type, _VectorType):
        return ir.VectorType(_LLVM_SCALARS[numba_type.dtype], numba_type.width)
    return _LLVM_SCALARS[numba_type]


@register_model(_VectorType)
def _create_vector_model(manager: Any, vector_type: _VectorType) -> Any:
    return models.PrimitiveModel(manager, vector_type, _get_llvm_type(vector_type))


def _shuffle_lanes(builder: Any, a: Any, b: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_INT32, len(lanes)), lanes))


def _broadcast_scalar(
    context: Any, builder: Any, value: Any, value_type: Any, vector_type: _VectorType
) -> Any:
    if isinstance(value_type, _VectorType):
        return value
    scalar = context.cast(builder, value, value_type, vector_type.dtype)
    vector = builder.insert_element(_get_llvm_type(vector_type)(ir.Undefined), scalar, _INT32(0))
    return _shuffle_lanes(builder, vector, vector, [0] * vector_type.width)


def _define_operator(function: Any, float_op: str, int_op: str, *comparison: str) -> None:
    def infer_type(a: Any, b: Any) -> Any:
        vector_types = {operand for operand in (a, b) if isinstance(operand, _VectorType)}
        if len(vector_types) != 1:
            return None
        vector_type = vector_types.pop()
        return _VectorType(types.boolean, vector_type.width) if comparison else vector_type

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector_type = next(each for each in signature.args if isinstance(each, _VectorType))
        operands = [
            _broadcast_scalar(context, builder, value, value_type, vector_type)
            for value, value_type in zip(args, signature.args, strict=True)
        ]
        instruction = getattr(builder, float_op if vector_type.dtype == types.float64 else int_op)
        return instruction(*comparison, *operands)

    type_callable(function)(lambda _: infer_type)
    lower_builtin(function, _VectorType, _VectorType)(emit)
    lower_builtin(function, _VectorType, types.Number)(emit)
    lower_builtin(function, types.Number, _VectorType)(emit)


_define_operator(operator.add, "fadd", "add")
_define_operator(operator.iadd, "fadd", "add")
_define_operator(operator.sub, "fsub", "sub")
_define_operator(operator.mul, "fmul", "mul")
_define_operator(operator.truediv, "fdiv", "sdiv")
_define_operator(operator.and_, "and_", "and_")
_define_operator(operator.lt, "fcmp_ordered", "icmp_signed", "<")
_define_operator(operator.gt, "fcmp_ordered", "icmp_signed", ">")
_define_operator(operator.ge, "fcmp_ordered", "icmp_signed", ">=")


@intrinsic
def select_lanes(_: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    """Select lanes as `np.where` does. `if_true` must be a vector."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        fallback = _broadcast_scalar(context, builder, args[2], if_false, if_true)
        return builder.select(args[0], args[1], fallback)

    return if_true(mask, if_true, if_false), emit


@intrinsic
def to_bitmask(_: Any, mask: Any) -> Any:
    """Return an integer whose bit i is lane i of the boolean vector `mask`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.zext(builder.bitcast(args[0], ir.IntType(mask.width)), _INT64)

    return types.int64(mask), emit


@intrinsic
def get_lane(_: Any, vector: Any, index: Any) -> Any:
    """Return lane `index` of `vector`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.extract_element(*args)

    return vector.dtype(vector, types.intp), emit


def _define_bitcast(source_type: Any, dtype: Any) -> Any:
    is_vector = isinstance(source_type, _VectorType)
    result_type = _VectorType(dtype, source_type.width) if is_vector else dtype

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], _get_llvm_type(result_type))

    return result_type(source_type), emit


@intrinsic
def to_bits(_: Any, value: Any) -> Any:
    """Reinterpret `value`, a float or a vector of floats, as int64."""
    return _define_bitcast(value, types.int64)


@intrinsic
def from_bits(_: Any, bits: Any) -> Any:
    """Reinterpret `bits`, an integer or a vector of integers, as float64."""
    return _define_bitcast(bits, types.float64)


@intrinsic
def make_pair(_: Any, first: Any, second: Any) -> Any:
    """Return the vector (`first`, `second`), of floats if `first` is a float."""
    pair_type = _VectorType(types.float64 if first == types.float64 else types.int64, 2)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pair = builder.insert_element(_get_llvm_type(pair_type)(ir.Undefined), args[0], _INT32(0))
        return builder.insert_element(pair, args[1], _INT32(1))

    return pair_type(pair_type.dtype, pair_type.dtype), emit


@intrinsic
def transpose_pairs(_: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Return the vector of the four pairs' first lanes, and that of their second lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        even, odd = (_shuffle_lanes(builder, args[i], args[i + 2], [0, 1, 2, 3]) for i in (0, 1))
        firsts = _shuffle_lanes(builder, even, odd, [0, 4, 2, 6])
        seconds = _shuffle_lanes(builder, even, odd, [1, 5, 3, 7])
        return context.make_tuple(builder, signature.return_type, [firsts, seconds])

    return types.UniTuple(_VectorType(a.dtype, 4), 2)(a, b, c, d), emit


def _get_vector_pointer(
    context: Any, builder: Any, signature: Any, args: Any, vector_type: _VectorType
) -> Any:
    row_type = _get_llvm_type(_VectorType(vector_type.dtype, 2))
    address = _get_pointer(context, builder, signature, args, row_type)
    return builder.bitcast(address, _get_llvm_type(vector_type).as_pointer())


def _define_row_accessors(row_count: int) -> tuple[Any, Any]:
    """Return intrinsics that load and store `row_count` adjacent rows of a two-column array."""

    def load_rows(_: Any, array: Any, row: Any) -> Any:
        vector_type = _VectorType(array.dtype, 2 * row_count)

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            address = _get_vector_pointer(context, builder, signature, args, vector_type)
            return builder.load(address, align=8)

        return vector_type(array, types.intp), emit

    def store_rows(_: Any, array: Any, row: Any, value: Any) -> Any:
        vector_type = _VectorType(array.dtype, 2 * row_count)

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            vector = _broadcast_scalar(context, builder, args[2], value, vector_type)
            address = _get_vector_pointer(context, builder, signature, args, vector_type)
            builder.store(vector, address, align=8)

        return types.void(array, types.intp, value), emit

    add_bounds_check = _check_bounds(row_count)
    return add_bounds_check(intrinsic(load_rows)), add_bounds_check(intrinsic(store_rows))


load_pair, store_pair = _define_row_accessors(1)
load_two_pairs, store_two_pairs = _define_row_accessors(2)


@_check_bounds(16)
@intrinsic
def count_below(_: Any, array: Any, start: Any, value: Any) -> Any:
    """Count the floats in `array[start : start + 16]` that are less than `value`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector_type = _VectorType(types.float64, 16)
        address = _get_pointer(context, builder, signature, args, _FLOAT64)
        address = builder.bitcast(address, _get_llvm_type(vector_type).as_pointer())
        limit = _broadcast_scalar(context, builder, args[2], types.float64, vector_type)
        mask = builder.fcmp_ordered("<", builder.load(address, align=8), limit)
        return builder.zext(builder.ctpop(builder.bitcast(mask, ir.IntType(16))), _INT64)

    return types.int64(array, types.intp, types.float64), emit
