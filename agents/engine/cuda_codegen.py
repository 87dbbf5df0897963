"""Translation of stages to CUDA C with `cupyx.jit`, with one block of threads per tile.

CuPy marks `cupyx.jit` experimental and keeps its types private, so this is the only file that
touches it.
"""

import warnings
from functools import cache, lru_cache
from typing import Any, NamedTuple

import cupy
import numpy as np
from cupyx import jit
from cupyx.jit import _compile, _cuda_types
from cupyx.jit._internal_types import BuiltinFunc, Constant, Data

from fairveil.agents.engine import layout, primitives
from fairveil.agents.engine.callbacks import UserCallbacks
from fairveil.agents.engine.cuda_transpiler import ARRAY, NUMBER, CudaTranspiler
from fairveil.agents.engine.dtypes import HALF, ONE, TILE, Real, f32
from fairveil.agents.engine.linker import Linker
from fairveil.agents.engine.stage import (
    ArgumentKind,
    Stage,
    generate_kernel,
    list_arguments,
    list_kernel_parameters,
)

WARP, WARPS = 32, 4
THREADS = WARP * WARPS
PART = TILE // WARPS
MIN_BLOCKS_PER_MULTIPROCESSOR = 4  # which caps the registers of each thread
NVRTC_OPTIONS = ("--prec-div=false", "--prec-sqrt=false")  # accurate to 2 ulp
ENTRY_POINT = "run_stages"

# CuPy compares pointer types by identity.
_get_pointer_type = cache(lambda dtype: _cuda_types.Ptr(_cuda_types.Scalar(dtype)))


class _PointerOffset(BuiltinFunc):
    """The GPU's `primitives.at`."""

    def call(self, env: Any, column: Any, offset: Any) -> Any:
        code = f"(&{column.code}[{Data.init(offset, env).code}])"
        return Data(code, _get_pointer_type(column.ctype.child_type.dtype))


class _LaneRange(BuiltinFunc):
    """The GPU's `primitives.lanes`."""

    def call(self, env: Any, count: Any) -> Any:
        stop = Data(f"min({count.code}, {PART})", _cuda_types.int32)
        loop = jit.range.call(env, Constant(0), stop, Constant(WARP))
        loop.unroll = True  # so that scratch can be held in registers
        return loop


class _ShuffleXor(BuiltinFunc):
    """`jit.shfl_xor_sync`, which cannot itself be translated on a machine without a GPU."""

    def call(self, env: Any, value: Any, lane_mask: Any) -> Any:
        return Data(f"__shfl_xor_sync(0xffffffff, {value.code}, {lane_mask.code})", value.ctype)


_shuffle_xor: Any = _ShuffleXor()


class _DeviceIntrinsic(BuiltinFunc):
    """One of the functions that a GPU has an instruction for."""

    def __init__(self, name: str) -> None:
        self._name = name

    def call(self, env: Any, value: Any) -> Any:
        return Data(f"{self._name}({value.code})", _cuda_types.Scalar(f32))


_log: Any = _DeviceIntrinsic("__logf")
MAX_SERIES_ARGUMENT, THIRD = f32(0.02), f32(1 / 3)


def _compute_log1p(x: Real) -> Real:
    """Return `log(1 + x)`, by a series near 0, where the hardware's error of 4e-7 is too much."""
    return x + x * x * (THIRD * x - HALF) if x < MAX_SERIES_ARGUMENT else _log(ONE + x)


class _UserCallback(BuiltinFunc):
    """A call to the user's `function`, whose C names start with `role`."""

    def __init__(self, function: Any, role: str) -> None:
        self._function, self._role = function, role

    def call(self, env: Any, *values: Any) -> Any:
        arguments, transpiler = (
            [Data.init(value, env) for value in values],
            CudaTranspiler(self._role),
        )
        c_types = (
            ARRAY if isinstance(value.ctype, _cuda_types.Ptr) else NUMBER for value in arguments
        )
        name = transpiler.translate_function(self._function, tuple(c_types))
        for code in transpiler.definitions:
            env.generated.add_code(code)
        return Data(
            f"{name}({', '.join(value.code for value in arguments)})", _cuda_types.Scalar(f32)
        )


def _create_warp_reduction(combine: Any) -> Any:
    """Return a function that gives every thread of a warp its values' reduction by `combine`."""

    def reduce_warp(partial: Real) -> Real:
        for level in range(5):
            partial = combine(partial, _shuffle_xor(partial, 1 << level))
        return partial

    return jit.rawkernel(device=True)(reduce_warp)


class KernelSpecification(NamedTuple):
    """Everything that determines a kernel's source."""

    stages: tuple[Stage, ...]
    callbacks: UserCallbacks
    argument_types: tuple[Any, ...]
    # With these known, the compiler unrolls the loops over candidates and removes dead branches.
    constants: tuple[tuple[str, int], ...]


def specify_kernel(
    stages: tuple[Stage, ...], values: dict[str, Any], callbacks: UserCallbacks
) -> tuple[tuple[Any, ...], KernelSpecification]:
    """Return `values` as the kernel's arguments after the key, and its specification."""
    ordered = map(values.__getitem__, list_kernel_parameters(stages))
    arguments = tuple(np.int32(value) if isinstance(value, int) else value for value in ordered)
    argument_types = tuple(
        (_get_pointer_type if value.ndim else _cuda_types.Scalar)(value.dtype)
        for value in arguments
    )
    suffixes = {ArgumentKind.CONSTANT: "", ArgumentKind.COLUMN: "_stride"}
    constants = tuple(
        (name := argument.name + suffixes[argument.kind], int(values[name]))
        for argument in list_arguments(stages)
        if argument.kind in suffixes
    )
    return arguments, KernelSpecification(stages, callbacks, argument_types, constants)


def generate_source(specification: KernelSpecification) -> str:
    """Return the CUDA C of a kernel that takes the first tile, the key and the stages' arguments.

    The arguments that are among the specification's `constants` are passed, but ignored.
    """
    stages, callbacks, argument_types, constants = specification
    translated = _transpile_stages(stages, callbacks, argument_types)
    names = list_kernel_parameters(stages)
    parameters = ", ".join(
        f"{c_type} {'__restrict__ ' * isinstance(c_type, _cuda_types.Ptr)}{name}"
        for c_type, name in zip(argument_types, names, strict=True)
    )
    arguments = ", ".join(str(dict(constants).get(name, name)) for name in names)
    call = (
        f"{translated.func_name}"
        f"(tile, tile * {WARPS} + warp, lane, {{}}, scratch, low_key, high_key, {arguments});"
    )
    return f"""{translated.code.replace("__device__", "__device__ __forceinline__")}
extern "C" __global__ void __launch_bounds__({THREADS}, {MIN_BLOCKS_PER_MULTIPROCESSOR})
{ENTRY_POINT}(long long first_tile, unsigned low_key, unsigned high_key, {parameters}) {{
  long long tile = first_tile + blockIdx.x;
  int warp = threadIdx.x / {WARP}, lane = warp * {PART} + threadIdx.x % {WARP};
  int count = table_tiles[tile * {layout.TILE_FIELDS} + {layout.AGENT_COUNT}];
  float scratch[{PART}];  // its lanes are a warp apart, and the rows of each lie in between
  // Full tiles get their own copy, in which every loop over lanes has a known length.
  if (count == {TILE}) {call.format(PART)}
  else {call.format("count - lane")}
}}"""


@lru_cache(maxsize=64)
def _transpile_stages(
    stages: tuple[Stage, ...], callbacks: UserCallbacks, argument_types: tuple[Any, ...]
) -> Any:
    """Return CuPy's translation of the device function that runs `stages` on one tile."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "cupyx.jit.rawkernel is experimental", FutureWarning)
        implementations: dict[Any, Any] = {
            primitives.lanes: _LaneRange(),
            primitives.at: _PointerOffset(),
            primitives.maximum: cupy.fmax,
            primitives.minimum: cupy.fmin,
            primitives.reduce_sum: _create_warp_reduction(cupy.add),
            primitives.reduce_max: _create_warp_reduction(cupy.fmax),
            primitives.sqrt: cupy.sqrt,
            primitives.exp: _DeviceIntrinsic("__expf"),
            primitives.log1p: jit.rawkernel(device=True)(_compute_log1p),
        }
        for placeholder, function in callbacks.replacements.items():
            implementations[placeholder] = _UserCallback(function, placeholder.__name__)
        linker = Linker(jit.rawkernel(device=True), implementations, ROW=1)
        kernel = linker.link_function(generate_kernel(stages, "run_tile"))
    tile_types = (
        *map(_cuda_types.Scalar, ("i8", "i8", "i4", "i4")),
        _get_pointer_type(cupy.dtype(f32)),
        *map(_cuda_types.Scalar, ("u4", "u4")),
    )
    with warnings.catch_warnings():
        # CuPy ignores decorators in the source, which is correct for `declare_stage`.
        warnings.filterwarnings("ignore", "Decorator declare_stage", RuntimeWarning)
        return _compile.transpile(
            kernel, ["__device__"], "cuda", tile_types + argument_types, _cuda_types.void
        )
