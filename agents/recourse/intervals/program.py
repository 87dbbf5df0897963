"""The derived features and decline rules of an action set, as a program on intervals.

The program's *registers* each hold an interval. The first are the mutable features. The others hold
the derived features, a row's fixed values, constants and intermediate results.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fairveil.agents.actions.action_set import ActionSet
from fairveil.agents.recourse.batching import jit_inline, jit_internal
from fairveil.agents.recourse.intervals.arithmetic import apply_opcode
from fairveil.mechanisms.formulas.decline_rules import (
    COMPARISONS,
    CategoryCondition,
    Condition,
)
from fairveil.mechanisms.formulas.derived import compute_residuals
from fairveil.mechanisms.formulas.formula import COLUMN, CONSTANT, UFUNCS, Formula
from fairveil.mechanisms.typing import Floats

LOW, HIGH = range(2)  # the columns of the registers
# The columns of an instruction and of a condition. The operands are registers.
OPCODE, LEFT, RIGHT, TARGET, DEPENDENCIES = range(5)
IS_LAST = TARGET  # in a condition: whether it is the last of its rule
# The opcode that assigns the LEFT formula to a derived feature. Three registers from RIGHT on hold
# the row's recorded value, its formula's value, and the difference that the feature keeps.
DERIVE = -1
GREATER, GREATER_EQUAL, LESS, LESS_EQUAL, EQUAL, NOT_EQUAL = range(len(COMPARISONS))


class IntervalProgram(NamedTuple):
    """The instructions that fill the registers, and the conditions of all rules.

    DEPENDENCIES is a bit mask of the mutable features that a result depends on.
    """

    instructions: NDArray[np.int64]
    conditions: NDArray[np.int64]


class ProgramCompiler:
    """The `program` of `action_set`, with the register of each feature that actions change."""

    def __init__(self, action_set: ActionSet) -> None:
        self._action_set = action_set
        self._initialisers: list[Callable[[pd.DataFrame], Any] | None] = []
        self._instructions: list[tuple[int, ...]] = []
        self.dependencies: list[int] = []  # by register
        self.registers = {
            name: self._add_register(None, 1 << index)
            for index, name in enumerate(action_set.names)
        }
        for name, formula in action_set.derived.formulas.items():
            self.registers[name] = self._compile_derived(name, formula)
        conditions = [
            self._compile_condition(condition, index == len(rule.conditions))
            for rule in action_set.decline_rules
            for index, condition in enumerate(rule.conditions, 1)
        ]
        self.program = IntervalProgram(
            *(np.array(rows, np.int64).reshape(-1, 5) for rows in (self._instructions, conditions))
        )

    def compute_initial_registers(self, features: pd.DataFrame) -> Floats:
        """Return the registers that no action changes, with shape (rows, registers)."""
        registers = np.zeros((len(features), len(self._initialisers)))
        for register, initialise in enumerate(self._initialisers):
            if initialise:
                registers[:, register] = initialise(features)
        return registers

    def _add_register(self, initialise: Callable[..., Any] | None, dependencies: int = 0) -> int:
        """Return a new register. `initialise` gives its value for each row, if that is fixed."""
        self._initialisers.append(initialise)
        self.dependencies.append(dependencies)
        return len(self.dependencies) - 1

    def _add_constant(self, value: float) -> int:
        """Return a new register that holds `value`."""
        return self._add_register(lambda features: value)

    def _add_instruction(self, opcode: int, left: int, right: int) -> int:
        """Append an instruction, and return the register of its result."""
        dependencies = self.dependencies[left] | self.dependencies[right]
        target = self._add_register(None, dependencies)
        self._instructions.append((opcode, left, right, target, dependencies))
        return target

    def _compile_formula(self, formula: Formula) -> int:
        """Append the instructions of `formula`, and return the register of its value."""
        stack: list[int] = []
        for opcode, operand in formula.program:
            if opcode == CONSTANT:
                stack.append(self._add_constant(operand))
            elif opcode != COLUMN:
                start = -UFUNCS[opcode].nin
                stack[start:] = [self._add_instruction(opcode, stack[start], stack[-1])]
            elif operand in self.registers:
                stack.append(self.registers[operand])
            else:
                stack.append(self._add_register(Formula.from_column(operand).evaluate))
        return stack[0]

    def _compile_derived(self, name: str, formula: Formula) -> int:
        """Append the instructions of the derived feature `name`, and return its register."""
        value, read_recorded = self._compile_formula(formula), Formula.from_column(name).evaluate
        recorded = self._add_register(read_recorded)
        self._add_register(formula.evaluate)
        self._add_register(
            lambda features: compute_residuals(read_recorded(features), formula.evaluate(features))
        )
        return self._add_instruction(DERIVE, value, recorded)

    def _compile_condition(self, condition: Condition, is_last: bool) -> tuple[int, ...]:
        """Return the row of `conditions` for `condition`."""
        if self.registers.keys().isdisjoint(condition.columns):
            symbol, left, right = (
                "==",
                self._add_register(condition.evaluate),
                self._add_constant(1),
            )
        elif isinstance(condition, CategoryCondition):
            levels = [*self._action_set.categories[condition.feature], condition.category]
            symbol, left = "!=" if condition.is_negated else "==", self.registers[condition.feature]
            right = self._add_constant(levels.index(condition.category))
        else:
            symbol, left = condition.symbol, self._compile_formula(condition.left)
            right = self._compile_formula(condition.right)
        dependencies = self.dependencies[left] | self.dependencies[right]
        return list(COMPARISONS).index(symbol), left, right, is_last, dependencies


@jit_internal
def run_program(program: IntervalProgram, registers: Floats) -> int:
    """Fill `registers` from the mutable features' intervals, and check the rules on them.

    Return -1 if every action in those intervals is infeasible. Otherwise return the bit mask of the
    mutable features on which it depends whether a rule declines one.
    """
    instructions, conditions = program
    for index in range(len(instructions)):
        left, right = instructions[index, LEFT], instructions[index, RIGHT]
        low, high = registers[left, LOW], registers[left, HIGH]
        if instructions[index, OPCODE] != DERIVE:
            low, high = apply_opcode(
                instructions[index, OPCODE],
                (low, high),
                (registers[right, LOW], registers[right, HIGH]),
            )
        elif not (low < high or np.isfinite(low)):
            if np.isfinite(registers[right + 1, LOW]):
                return -1
            low = high = registers[right, LOW]
        else:
            low, high = _add_residual(low, high, registers, right)
        registers[instructions[index, TARGET], LOW] = low
        registers[instructions[index, TARGET], HIGH] = high
    undecided_features, rule_features, must_decline, may_decline = 0, 0, True, True
    for index in range(len(conditions)):
        is_always_true, is_always_false = _compare_intervals(conditions[index], registers)
        must_decline, may_decline = must_decline & is_always_true, may_decline & ~is_always_false
        rule_features |= 0 if is_always_true else conditions[index, DEPENDENCIES]
        if conditions[index, IS_LAST]:
            if must_decline:
                return -1
            undecided_features |= rule_features if may_decline else 0
            rule_features, must_decline, may_decline = 0, True, True
    return undecided_features


@jit_inline
def _add_residual(low: float, high: float, registers: Floats, start: int) -> tuple[float, float]:
    """Return a derived feature's interval, given its formula's, as `update_features` defines it."""
    recorded, initial = registers[start, LOW], registers[start + 1, LOW]
    residual = registers[start + 2, LOW]
    if low == high:
        value = recorded if low == initial else low + residual
        return value, value
    if residual != residual:
        return np.nan, np.nan
    if recorded != recorded:  # an action may define it, so it is a number or missing
        return -np.inf, np.inf
    if low <= initial <= high or not np.isfinite(initial):
        return min(low + residual, recorded), max(high + residual, recorded)
    return low + residual, high + residual


@jit_inline
def _compare_intervals(condition: NDArray[np.int64], registers: Floats) -> tuple[bool, bool]:
    """Return whether `condition` is true for all values in its registers, and whether for none."""
    symbol, left, right = condition[OPCODE], condition[LEFT], condition[RIGHT]
    if symbol in (LESS, LESS_EQUAL):
        left, right = right, left
    a, b = registers[left, LOW], registers[left, HIGH]
    c, d = registers[right, LOW], registers[right, HIGH]
    if symbol in (GREATER, LESS):
        return a > d, not b > c
    if symbol in (GREATER_EQUAL, LESS_EQUAL):
        return a >= d, not b >= c
    is_equal, is_different = a == d and b == c, not (a <= d and c <= b)
    return (is_equal, is_different) if symbol == EQUAL else (is_different, is_equal)
