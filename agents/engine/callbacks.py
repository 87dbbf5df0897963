"""The user's policy and belief update: their placeholders in kernel code, and their validation."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any, NamedTuple, Self

import numpy as np

from fairveil.agents.engine.dtypes import Column, Real
from fairveil.agents.engine.stage import Stage
from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.typing import Floats

POLICY_KEY, UPDATE_KEY = "agents.policy", "agents.belief.update"


def call_user_policy(
    score: Real, best: Real, reach: Real, beliefs: Column, thresholds: Column, count: int
) -> Real:
    """Return one agent's gain. The linker replaces this function with the user's."""
    return best


def call_user_update(belief: Real, likelihood: Real, rate: Real) -> Real:
    """Return one candidate's new weight. The linker replaces this function with the user's."""
    return belief


class UserCallbacks(NamedTuple):
    """The user's functions. `captured_values` identifies the globals that a compiler freezes."""

    policy: Any = None
    update: Any = None
    captured_values: str = ""

    @classmethod
    def from_functions(cls, policy: Any, update: Any) -> Self:
        """Return the callbacks with the values that `policy` and `update` capture now."""
        captured = [_list_captured(function, ()) for function in (policy, update) if function]
        return cls(policy, update, repr(captured) if captured else "")

    @property
    def replacements(self) -> dict[Any, Any]:
        """The user's function for each placeholder that has one."""
        functions = {call_user_policy: self.policy, call_user_update: self.update}
        return {placeholder: function for placeholder, function in functions.items() if function}

    def select_for_stages(self, stages: Iterable[Stage]) -> UserCallbacks:
        """Return only the callbacks that `stages` call, so that other stages stay cached."""
        if not self.captured_values:
            return self
        names = {name for stage in stages for name in stage.function.__code__.co_names}
        return UserCallbacks.from_functions(
            self.policy if call_user_policy.__name__ in names else None,
            self.update if call_user_update.__name__ in names else None,
        )

    def validate_calls(self, thresholds: Floats) -> None:
        """Call each function as plain Python, since compiled code checks no index."""
        count = len(thresholds)
        if self.policy:
            with _convert_errors(POLICY_KEY):
                clipped = tuple(thresholds.clip(-9, 9))
                for score in np.linspace(-3, 3, 25):
                    for beliefs in (np.full(count, 1 / count), np.eye(count)[-1]):
                        float(self.policy(score, 0.1, 0.5, tuple(beliefs), clipped, count))
        if self.update:
            with _convert_errors(UPDATE_KEY):
                float(self.update(0.5, 0.5, 0.5))

    @property
    def key(self) -> str:
        """The scenario keys of the functions, for error messages."""
        return " or ".join([POLICY_KEY] * bool(self.policy) + [UPDATE_KEY] * bool(self.update))

    def create_compile_error(self, error: Exception) -> InputError:
        """Return the error to raise when a compiler has rejected a function with `error`."""
        message = " ".join(line for line in str(error).splitlines() if "Failed in" not in line)
        return InputError(
            "your function cannot be compiled.",
            key=self.key,
            hint="Keep to numbers, if, for, min, max, abs and math's functions. The compiler "
            f"says: {message.strip()[:300]}",
        )


def check_callback_results(invalid_gain_count: float, invalid_weight_count: float) -> None:
    """Raise an `InputError` if a round counted any invalid result of the user's functions."""
    if invalid_gain_count:
        raise InputError(
            f"your function gave {invalid_gain_count:,.0f} agents a gain that is negative, over "
            "1e6 or not a number.",
            key=POLICY_KEY,
            hint="Return 0.0 to stay.",
        )
    if invalid_weight_count:
        raise InputError(
            "your function gave a weight that is negative or not a number, or an agent's weights "
            "were all zero.",
            key=UPDATE_KEY,
        )


@contextmanager
def _convert_errors(key: str) -> Iterator[None]:
    """Report a programming error in a trial call as an `InputError` under `key`."""
    try:
        with np.errstate(all="ignore"):
            yield
    except (IndexError, TypeError, NameError) as error:
        raise InputError(f"on a trial call, your function raised {error!r}.", key=key) from error
    except ArithmeticError, ValueError:
        pass  # the trial's arguments may be ones that no agent ever has


def _list_captured(function: Any, callers: tuple[Any, ...]) -> list[Any]:
    """Return the global and closure values that `function` and its callees read."""
    variables = inspect.getclosurevars(function)
    return [
        (id(value), _list_captured(value, (*callers, function)))
        if isinstance(value, FunctionType) and value not in callers
        else value
        for value in (*variables.nonlocals.values(), *variables.globals.values())
    ]
