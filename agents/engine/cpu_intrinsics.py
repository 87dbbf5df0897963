"""The CPU's implementation of the kernel primitives, written so that LLVM can vectorise them."""

import math
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from fairveil.agents.engine import primitives
from fairveil.agents.engine.dtypes import ONE, TWO, Real, f32

# Contraction alone: reassociating would undo the orderings that keep the round in range.
# Without a reference count, a wrapper or Python's division check, a call costs nothing.
OPTIONS: dict[str, Any] = {
    "fastmath": {"contract"},
    "error_model": "numpy",
    "forceinline": True,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "_nrt": False,
}
jit_inline = numba.njit(**OPTIONS)
# The tile, its agent count, scratch, the two words of the key, and the stage's encoded arguments.
STAGE_SIGNATURE = types.int32(
    types.int64, types.int64, types.CPointer(types.float32), types.uint32, types.uint32,
    types.CPointer(types.int64),
)  # fmt: skip

LOG2_E = f32(1 / math.log(2))
# Adding this rounds to a whole number, and leaves its biased exponent in the last bits.
ROUNDING_CONSTANT = f32(1.5 * 2**23 + 127)
MIN_EXPONENT = f32(-80)
LN_2 = f32(math.log(2))


def _fit_polynomial(function: Any, degree: int, low: float, high: float) -> tuple[Real, ...]:
    """Return the coefficients of a Chebyshev interpolant of `function`, lowest power first."""
    series = np.polynomial.Chebyshev.interpolate(function, degree, (low, high))
    return tuple(series.convert(kind=np.polynomial.Polynomial).coef.astype("f4"))


# Both are good to about a float32's last bit. They fit f(x)/x, so that zero is exact.
EXP2M1_OVER_X = _fit_polynomial(lambda x: np.expm1(x * math.log(2)) / x, 5, -0.5, 0.5)
MAX_RATIO = (2**0.5 - 1) / (2**0.5 + 1)
LOG_OVER_RATIO = _fit_polynomial(lambda x: 2 * np.arctanh(x**0.5) / x**0.5, 2, 0, MAX_RATIO**2)


@intrinsic
def at(typing_context: Any, column: Any, offset: Any) -> Any:
    """Return a raw pointer to `column[offset]`, which Numba indexes without wraparound checks."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = arguments[0]
        if isinstance(column, types.Array):
            start = context.make_array(column)(context, builder, start).data
        return builder.gep(start, [arguments[1]], inbounds=True)

    return types.CPointer(column.dtype)(column, types.int64), emit_code


@intrinsic
def call_stage(
    typing_context: Any, address: Any, tile: Any, count: Any, scratch: Any, low_key: Any,
    high_key: Any, words: Any,
) -> Any:  # fmt: skip
    """Call the C function of `STAGE_SIGNATURE` at `address`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function_type = ir.FunctionType(ir.IntType(32), [value.type for value in arguments[1:]])
        pointer = builder.inttoptr(arguments[0], function_type.as_pointer())
        return builder.call(pointer, arguments[1:])

    return types.int32(types.int64, *STAGE_SIGNATURE.args), emit_code


def create_argument_loader(type_codes: str) -> Any:
    """Return an intrinsic that decodes an array of 64-bit words into a tuple of arguments.

    Each of `type_codes` is a NumPy type character for a pointer, or "_" for an integer.
    """

    @intrinsic
    def load_arguments(typing_context: Any, words: Any) -> Any:
        argument_types = types.Tuple([
            types.int64 if code == "_" else types.CPointer(numba.from_dtype(np.dtype(code)))
            for code in type_codes
        ])  # fmt: skip

        def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            values = []
            for index, argument_type in enumerate(argument_types):
                word = builder.load(builder.gep(arguments[0], [ir.IntType(64)(index)]))
                if isinstance(argument_type, types.CPointer):
                    word = builder.inttoptr(word, context.get_value_type(argument_type))
                values.append(word)
            return context.make_tuple(builder, argument_types, values)

        return argument_types(words), emit_code

    return load_arguments


@intrinsic
def _build_power_of_two(typing_context: Any, rounded: Any) -> Any:
    """Return 2**n, where `rounded` is n + `ROUNDING_CONSTANT`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = ir.IntType(32)
        biased = builder.bitcast(arguments[0], word)
        return builder.bitcast(builder.shl(biased, word(23)), ir.FloatType())

    return types.float32(types.float32), emit_code


@intrinsic
def _find_nearest_power_of_two(typing_context: Any, number: Any) -> Any:
    """Return the exponent and the inverse of the power of two that is nearest in ratio."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word, single = ir.IntType(32), ir.FloatType()
        root_half, one = (word(int(f32(value).view("i4"))) for value in (0.5**0.5, 1))
        above = builder.sub(builder.bitcast(arguments[0], word), root_half)
        exponent = builder.sitofp(builder.ashr(above, word(23)), single)
        inverse = builder.bitcast(builder.sub(one, builder.and_(above, word(-(2**23)))), single)
        return context.make_tuple(builder, signature.return_type, [exponent, inverse])

    return types.UniTuple(types.float32, 2)(types.float32), emit_code


@intrinsic
def _fuse_multiply_add(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    """Return `a * b + c`. LLVM does not itself fuse a product that two sums share."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        single = ir.FloatType()
        kind = ir.FunctionType(single, [single] * 3)
        return builder.call(
            builder.module.declare_intrinsic("llvm.fmuladd", [single], kind), arguments
        )

    return a(a, b, c), emit_code


def _create_binary_intrinsic(emit: Any) -> Any:
    """Return an intrinsic on two float32 values, whose instructions `emit` builds."""

    @intrinsic
    def apply_operation(typing_context: Any, a: Any, b: Any) -> Any:
        def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return emit(builder, *arguments)

        # No promotion: a float64 in kernel code fails to compile.
        return (a(a, b), emit_code) if a == b == types.float32 else None

    return apply_operation


def _create_select_intrinsic(comparison: str) -> Any:
    """Return an intrinsic that selects `a` if `comparison` holds against `b`, and else `b`."""
    flags = ("nnan", "nsz")
    return _create_binary_intrinsic(
        lambda builder, a, b: builder.select(
            builder.fcmp_ordered(comparison, a, b, flags=flags), a, b, flags=flags
        )
    )


maximum, minimum = _create_select_intrinsic(">"), _create_select_intrinsic("<")
accumulate = _create_binary_intrinsic(
    lambda builder, a, b: builder.fadd(a, b, flags=("reassoc", "nsz"))
)


# Polynomials use Estrin's scheme, whose dependency chain is shorter than Horner's.
@jit_inline
def exp(x: Real) -> Real:
    """Return `e**x` by range reduction and a polynomial, since libm calls do not vectorise."""
    bounded, c = maximum(x, MIN_EXPONENT), EXP2M1_OVER_X
    rounded = _fuse_multiply_add(bounded, LOG2_E, ROUNDING_CONSTANT)
    remainder = _fuse_multiply_add(bounded, LOG2_E, ROUNDING_CONSTANT - rounded)
    square = remainder * remainder
    higher = (c[1] + c[2] * remainder) + square * ((c[3] + c[4] * remainder) + square * c[5])
    return ((ONE + c[0] * remainder) + square * higher) * _build_power_of_two(rounded)


@jit_inline
def log1p(x: Real) -> Real:
    """Return `log(1 + x)` by range reduction and a polynomial."""
    exponent, inverse = _find_nearest_power_of_two(ONE + x)
    remainder, c = x * inverse + (inverse - ONE), LOG_OVER_RATIO
    ratio = remainder / (remainder + TWO)
    square = ratio * ratio
    return exponent * LN_2 + ratio * (c[0] + square * (c[1] + square * c[2]))


PRIMITIVES = {
    primitives.lanes: range,
    primitives.at: at,
    primitives.maximum: maximum,
    primitives.minimum: minimum,
    primitives.accumulate: accumulate,
    primitives.sqrt: np.sqrt,
    primitives.exp: exp,
    primitives.log1p: log1p,
}
