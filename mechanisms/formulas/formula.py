"""Arithmetic formulas over columns, which are parsed into a stack program and never run as code."""

import ast
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.typing import Floats

MAX_FORMULA_LENGTH, MAX_FORMULA_DEPTH = 1000, 50

# The opcodes of a program. Those from ADD on take two operands.
COLUMN, CONSTANT, NEGATE, LOG, ABS, ADD, SUBTRACT, MULTIPLY, DIVIDE, POWER, MIN, MAX = range(12)
UFUNCS: dict[int, np.ufunc] = {
    NEGATE: np.negative, LOG: np.log, ABS: np.abs, ADD: np.add, SUBTRACT: np.subtract,
    MULTIPLY: np.multiply, DIVIDE: np.divide, POWER: np.power, MIN: np.minimum, MAX: np.maximum,
}  # fmt: skip
BINARY_OPCODES = {
    ast.Add: ADD, ast.Sub: SUBTRACT, ast.Mult: MULTIPLY, ast.Div: DIVIDE, ast.Pow: POWER,
}  # fmt: skip
# A number, a name in backticks, a function's name, or a column's name.
TOKEN = re.compile(r"((?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)|`([^`]+)`|([\w.]+\s*\()|([\w.]+)")
SYNTAX_HINT = (
    "Use columns, numbers, + - * / **, log(x), abs(x), min(x, y), max(x, y) and "
    "clip(x, low, high). Put a name with spaces or signs in backticks."
)

type Instruction = tuple[int, Any]  # an opcode, with the name of a COLUMN or value of a CONSTANT


@dataclass(frozen=True)
class Formula:
    """A formula as the user wrote it, and its instructions in postfix order."""

    text: str
    program: tuple[Instruction, ...]

    @classmethod
    def from_text(cls, text: str, key: str) -> Self:
        """Parse `text`, or raise `InputError` under `key`."""
        if len(text) > MAX_FORMULA_LENGTH:
            raise InputError(
                f"a formula has {len(text):,} characters, and the limit is {MAX_FORMULA_LENGTH:,}.",
                key=key,
                hint="Split it into several derived features.",
            )
        return cls(text, tuple(_FormulaParser(text, key).parse()))

    @classmethod
    def from_column(cls, name: str) -> Self:
        """Return the formula whose value is the column `name`."""
        return cls(name, ((COLUMN, name),))

    @property
    def columns(self) -> list[str]:
        """The distinct columns that the formula reads."""
        return list(dict.fromkeys(name for opcode, name in self.program if opcode == COLUMN))

    def rename_columns(self, rename: Callable[[str], str]) -> Self:
        """Return the formula that reads `rename(name)` for each column `name`."""
        program = [
            (opcode, rename(operand) if opcode == COLUMN else operand)
            for opcode, operand in self.program
        ]
        return type(self)(self.text, tuple(program))

    def evaluate(self, columns: Mapping[str, Any]) -> Floats:
        """Return the formula's values. A missing input gives NaN, and division by 0 is infinite."""
        stack: list[Any] = []
        with np.errstate(all="ignore"):
            for opcode, operand in self.program:
                if opcode in (COLUMN, CONSTANT):
                    value = columns[operand] if opcode == COLUMN else operand
                    stack.append(np.asarray(value, "f8"))
                else:
                    start = -UFUNCS[opcode].nin
                    stack[start:] = [UFUNCS[opcode](*stack[start:])]
        return stack[0]


class _FormulaParser:
    """A parser that replaces column names by placeholders, and then reads Python's syntax tree."""

    def __init__(self, text: str, key: str) -> None:
        self._text, self._key = text.strip(), key
        self._column_names: dict[str, str] = {}  # by placeholder

    def parse(self) -> Iterator[Instruction]:
        """Yield the instructions of the whole text."""
        source = " ".join(TOKEN.sub(self._replace_token, self._text).split())
        if not re.fullmatch(r"[\w. +\-*/(),]+", source):
            raise self._create_error("is not a formula")
        try:
            tree = ast.parse(source, mode="eval")
        except SyntaxError, RecursionError, MemoryError:
            raise self._create_error("is not a formula") from None
        yield from self._compile_node(tree.body, 0)

    def _replace_token(self, match: re.Match[str]) -> str:
        """Return a placeholder for a column's name, and any other token as it is."""
        number, quoted_name, call, name = match.groups()
        if number or call:
            return f" {match[0].lower()} "
        placeholder = f"column{len(self._column_names)}"
        self._column_names[placeholder] = quoted_name or name
        return f" {placeholder} "

    def _compile_node(self, node: ast.expr, depth: int) -> Iterator[Instruction]:
        """Yield the instructions of `node`, which is `depth` operations below the root."""
        if depth > MAX_FORMULA_DEPTH:
            raise InputError(
                f"a formula is nested over {MAX_FORMULA_DEPTH} operations deep.",
                key=self._key,
                hint="Split it into several derived features.",
            )
        steps: list[ast.expr | int]
        match node:
            case ast.Name(placeholder) if placeholder in self._column_names:
                yield COLUMN, self._column_names[placeholder]
                return
            case ast.Constant(int() | float() as number) if math.isfinite(float(str(number))):
                yield CONSTANT, float(number)
                return
            case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
                steps = [operand, NEGATE] if isinstance(sign, ast.USub) else [operand]
            case ast.BinOp(left, operator, right) if type(operator) in BINARY_OPCODES:
                steps = [left, right, BINARY_OPCODES[type(operator)]]
            case ast.Call(function, arguments, keywords=[]):
                steps = self._expand_call(ast.unparse(function), arguments)
            case _:
                raise self._create_error("is not a formula")
        for step in steps:
            if isinstance(step, int):
                yield step, None
            else:
                yield from self._compile_node(step, depth + 1)

    def _expand_call(self, function: str, arguments: list[ast.expr]) -> list[ast.expr | int]:
        """Return the operands and opcodes of a call to `function`, in postfix order."""
        match function, arguments:
            case "log" | "abs", [operand]:
                return [operand, LOG if function == "log" else ABS]
            case "clip", [operand, low, high]:
                return [operand, low, MAX, high, MIN]
            case "min" | "max", [first, *others] if others:
                steps: list[ast.expr | int] = [first]
                for other in others:
                    steps += [other, MIN if function == "min" else MAX]
                return steps
            case "log" | "abs" | "clip" | "min" | "max", _:
                raise self._create_error(f"gives {function} the wrong number of arguments")
        if any(placeholder in function for placeholder in self._column_names):
            raise self._create_error("is not a formula")
        raise self._create_error(f"calls {function[:40]!r}, which is not a listed function")

    def _create_error(self, problem: str) -> InputError:
        """Return the error that says that the text has this `problem`."""
        return InputError(f"{self._text[:80]!r} {problem}.", key=self._key, hint=SYNTAX_HINT)
