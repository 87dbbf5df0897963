"""Translation of a user's policy or belief update into CUDA C.

Functions are read from their bytecode, through Numba's IR, so both backends accept the same Python,
with or without a source file. Every number becomes a float, in which counts and indices are exact.
"""

import inspect
import math
import operator
from numbers import Real
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from numba.core import ir
from numba.core.compiler import run_frontend

# Division and square roots are correctly rounded, unlike in the kernel, so that 6 // 3 is 2.
# fmt: off
C_TEMPLATES: dict[Any, str] = {
    operator.add: "{} + {}", operator.sub: "{} - {}", operator.mul: "{} * {}",
    operator.truediv: "__fdiv_rn({}, {})", operator.floordiv: "floorf(__fdiv_rn({}, {}))",
    operator.mod: "{0} - {1} * floorf(__fdiv_rn({0}, {1}))", operator.pow: "powf({}, {})",
    operator.lt: "{} < {}", operator.le: "{} <= {}", operator.gt: "{} > {}",
    operator.ge: "{} >= {}", operator.eq: "{} == {}", operator.ne: "{} != {}",
    operator.and_: "int({}) & int({})", operator.or_: "int({}) | int({})",
    operator.xor: "int({}) ^ int({})", operator.neg: "-{}", operator.pos: "{}",
    operator.not_: "!{}", bool: "{} != 0", int: "truncf({})", pow: "powf({}, {})",
    **dict.fromkeys([float, np.float32, np.float64], "{}"),
    **dict.fromkeys([abs, np.abs, math.fabs], "fabsf({})"),
    **{
        getattr(module, name): f"{name}f({{}})"
        for module in (math, np)
        for name in ("exp", "log", "log1p", "expm1", "tanh", "floor", "ceil")
    },
    **dict.fromkeys([math.sqrt, np.sqrt], "__fsqrt_rn({})"),
}
# fmt: on
MIN_MAX_FUNCTIONS: dict[Any, str] = {
    min: "fminf",
    max: "fmaxf",
    np.minimum: "fminf",
    np.maximum: "fmaxf",
}
# The C types of variables. One that holds a module or a function exists only during translation.
NUMBER, ARRAY, RANGE = "float", "const float*", "Range"
PREAMBLE = "struct Range { float next, stop, step; };"


class CudaTranspiler:
    """A C translation unit. In `definitions`, each function follows those that it calls."""

    def __init__(self, prefix: str) -> None:
        self.definitions, self._prefix = [PREAMBLE], prefix
        self._function_names: dict[tuple[Any, tuple[str, ...]], str] = {}

    def translate_function(self, function: Any, argument_types: tuple[str, ...]) -> str:
        """Translate `function` for `argument_types`, once, and return its name in C."""
        if (key := (function, argument_types)) not in self._function_names:
            self._function_names[key] = name = f"{self._prefix}_{len(self._function_names)}"
            self.definitions.append(
                _FunctionEmitter(self, function, argument_types).emit_definition(name)
            )
        return self._function_names[key]


class _FunctionEmitter:
    """A generator of the C definition of one Python function."""

    def __init__(
        self, transpiler: CudaTranspiler, function: Any, argument_types: tuple[str, ...]
    ) -> None:
        self._transpiler, self._function = transpiler, function
        self._argument_types = argument_types
        self._variable_types: dict[str, str] = {}
        self._objects: dict[str, Any] = {}  # by variable: values that have no C type
        self._variable_indices: dict[str, int] = {}

    def emit_definition(self, name: str) -> str:
        """Return the function's C definition, under `name`."""
        statements = []
        for label, block in sorted(run_frontend(self._function).blocks.items()):
            statements += [f"at{label}:;", *map(self._emit_statement, block.body)]
        parameters = ", ".join(
            f"{c_type} a{index}" for index, c_type in enumerate(self._argument_types)
        )
        declarations = [
            f"{c_type} {self._get_identifier(variable)} = {{}};"
            for variable, c_type in self._variable_types.items()
        ]
        return "\n".join(
            [f"__device__ float {name}({parameters}) {{", *declarations, *statements, "}"]
        )

    def _emit_statement(self, statement: Any) -> str:
        """Return the C for one IR `statement`."""
        match statement:
            case ir.Jump():
                return f"goto at{statement.target};"
            case ir.Branch(cond=test, truebr=then, falsebr=otherwise):
                return f"if ({self._emit_value(test)}) goto at{then}; else goto at{otherwise};"
            case ir.Return():
                return f"return {self._emit_value(statement.value)};"
            case ir.Assign(target=target, value=value):
                c_type, code = self._emit_expression(value)
                if not c_type:
                    self._objects[target.name] = code
                    return ""
                self._variable_types[target.name] = c_type
                return f"{self._get_identifier(target.name)} = {code};"
        raise self._create_error(statement)

    def _emit_expression(self, value: Any) -> tuple[str, Any]:
        """Return the C type and code of `value`, or "" and the Python object that it names."""
        match value:
            case ir.Arg():
                return self._argument_types[value.index], f"a{value.index}"
            case ir.Const() | ir.Global() | ir.FreeVar():
                return _emit_constant(value.value)
            case ir.Var() if value.name in self._objects:
                return "", self._objects[value.name]
            case ir.Var():
                c_type = self._variable_types.get(value.name, NUMBER)
                return c_type, self._get_identifier(value.name)
            case ir.Expr(op="cast" | "getiter"):
                return self._emit_expression(value.value)
            case ir.Expr(op="binop" | "inplace_binop"):
                function = value.fn if value.op == "binop" else value.immutable_fn
                return self._emit_call(function, [value.lhs, value.rhs], {}, value)
            case ir.Expr(op="unary"):
                return self._emit_call(value.fn, [value.value], {}, value)
            case ir.Expr(op="call"):
                function = self._objects.get(value.func.name)
                return self._emit_call(function, value.args, dict(value.kws), value)
            case ir.Expr(op="getattr") if isinstance(
                self._objects.get(value.value.name), ModuleType
            ):
                return _emit_constant(getattr(self._objects[value.value.name], value.attr))
            case ir.Expr(op="build_tuple"):  # e.g. keyword names; any use is rejected
                return "", None
            case ir.Expr(op="getitem"):
                array = self._emit_value(value.value, ARRAY)
                return NUMBER, f"{array}[int({self._emit_value(value.index)})]"
            case ir.Expr(op="iternext"):
                iterator = self._emit_value(value.value, RANGE)
                return RANGE, f"{iterator}; {iterator}.next += {iterator}.step"
            case ir.Expr(op="pair_first"):
                return NUMBER, f"{self._emit_value(value.value, RANGE)}.next"
            case ir.Expr(op="pair_second"):
                iterator = self._emit_value(value.value, RANGE)
                return NUMBER, f"({iterator}.stop - {iterator}.next) * {iterator}.step > 0"
        raise self._create_error(value)

    def _emit_call(self, function: Any, args: Any, kwargs: Any, node: Any) -> tuple[str, str]:
        """Return the C type and code of a call to `function`. Errors report the line of `node`."""
        function = getattr(function, "py_func", function)  # unwrap `numba.njit`
        if isinstance(function, FunctionType):
            bound = inspect.signature(function).bind(*args, **kwargs)
            bound.apply_defaults()
            arguments = [
                self._emit_expression(argument)
                if isinstance(argument, ir.Var)
                else _emit_constant(argument)
                for argument in bound.arguments.values()
            ]
            if not all(argument_types := tuple(c_type for c_type, _ in arguments)):
                raise self._create_error(node)
            name = self._transpiler.translate_function(function, argument_types)
            return NUMBER, f"{name}({', '.join(code for _, code in arguments)})"
        values = list(map(self._emit_value, args))
        if function is range:
            start, stop, step = [*["0"] * (len(values) == 1), *values, "1"][:3]
            return RANGE, f"Range{{{start}, {stop}, {step}}}"
        if function in MIN_MAX_FUNCTIONS:
            opening = "".join(
                f"{MIN_MAX_FUNCTIONS[function]}({argument}, " for argument in values[:-1]
            )
            return NUMBER, opening + values[-1] + ")" * (len(values) - 1)
        if function not in C_TEMPLATES or kwargs:
            raise self._create_error(node)
        return NUMBER, C_TEMPLATES[function].format(*values)

    def _emit_value(self, variable: Any, expected_type: str = NUMBER) -> str:
        """Return the C code of `variable`, which must have `expected_type`."""
        c_type, code = self._emit_expression(variable)
        if c_type != expected_type:
            raise self._create_error(variable)
        return str(code)

    def _get_identifier(self, variable: str) -> str:
        """Return a numbered C identifier for `variable`, whose own name may be reserved in C."""
        return f"v{self._variable_indices.setdefault(variable, len(self._variable_indices))}"

    def _create_error(self, node: Any) -> NotImplementedError:
        """Return the error for an IR `node` that cannot be translated."""
        location = f"line {node.loc.line} of {self._function.__name__}"
        return NotImplementedError(f"{location} uses Python that is not supported on a GPU")


def _emit_constant(value: Any) -> tuple[str, Any]:
    """Return the C type and code of a numeric `value`, or else "" and `value` itself."""
    if not isinstance(value, Real | np.bool_):
        return "", value
    with np.errstate(over="ignore"):
        bits = int(np.float32(value).view("u4"))  # also represents infinities
    return NUMBER, f"__uint_as_float({bits}u)"
