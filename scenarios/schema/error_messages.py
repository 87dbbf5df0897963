"""Conversion of pydantic's errors to `InputError`, and of scenario keys to a caller's syntax."""

import re
import shlex
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, get_args, get_origin

from pydantic import ValidationError

from fairveil.mechanisms.errors import InputError, suggest_choice
from fairveil.scenarios.schema.fields import SettingsModel, find_section_class

# An audit's options that a scenario has under `decision_maker`.
OBJECTIVE_KEY_PATTERN = re.compile(r"decision_maker\.(?=scorer|decline_if|economics|monotone)")
POPULATION_KEY_PATTERN = re.compile(
    r"`population\.(?P<set>\w+): (?P<value>.+?[]}\"])`|\bpopulation\.(?P<key>[a-z_]+)\b"
)
TABLE_KEYS = ("population", "population.file", "population.data")
EXPECTED_BY_ERROR_TYPE = {
    "model_type": "a section of keys and values",
    "dict_type": "a mapping, as in {name: value}",
    "tuple_type": "a list, as in [first, second]",
    "float_parsing": "a number, as in 0.5",
    "int_parsing": "a whole number",
    "int_from_float": "a whole number",
    "bool_parsing": "true or false",
    "string_pattern_mismatch": "a short name of letters, digits, '_', '.' and '-'",
}


def convert_validation_error(error: ValidationError, root: type[SettingsModel]) -> InputError:
    """Return an `InputError` for the most informative problem in `error`."""
    # A misspelt key is often the cause of the other errors.
    problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    path = [str(part) for part in problem["loc"] if not str(part).startswith(("<", "[key]"))]
    key, error_type, context = ".".join(path), problem["type"], problem.get("ctx", {})
    if isinstance(context.get("error"), InputError):
        return context["error"]
    if error_type == "extra_forbidden":
        return InputError("unknown key.", key=key, hint=_suggest_key(path, root))
    if error_type == "missing":
        return InputError("missing.", key=key, hint="Add it to the scenario.")
    if error_type in ("too_short", "too_long"):
        limit = (
            f"least {context['min_length']}"
            if error_type == "too_short"
            else f"most {context['max_length']}"
        )
        # pydantic stops counting at the limit of a mapping.
        length = context["actual_length"] or len(problem["input"])
        return InputError(f"give at {limit}, not {length}.", key=key)
    hint = (
        f"It should be {EXPECTED_BY_ERROR_TYPE[error_type]}"
        if error_type in EXPECTED_BY_ERROR_TYPE
        else problem["msg"]
    )
    hint = hint.removeprefix("Value error, ").replace("Input should", "It should")
    return InputError(f"{str(problem['input'])[:80]!r} will not do.", key=key, hint=f"{hint}.")


@contextmanager
def rewrite_error_keys(flags: Collection[str] | None = None) -> Iterator[None]:
    """Rewrite the `population` keys in any `InputError` as the caller would type them.

    They become Python keywords if `flags` is None, and otherwise those flags or `--set` options.
    """

    def format_key(match: re.Match[str]) -> str:
        """Return the caller's spelling of the key, or the assignment, in `match`."""
        key, value = match["set"] or match["key"], match["value"]
        if flags is None:
            return f"{key}={value}" if value else key
        if value:
            return f"--set {shlex.quote(f'{key}={value}')}"
        return f"--{key.replace('_', '-')}" if key in flags else f"--set {key}"

    try:
        yield
    except InputError as error:
        key = "" if error.key in TABLE_KEYS else error.key
        key, reason, hint = (
            POPULATION_KEY_PATTERN.sub(format_key, OBJECTIVE_KEY_PATTERN.sub("population.", part))
            for part in (key, error.reason, error.hint)
        )
        raise InputError(reason, key=key, hint=hint) from None


def _suggest_key(path: list[str], root: type[SettingsModel]) -> str:
    """Return a hint for the unknown key at `path`: its correct section, or a similar sibling."""
    *parent, unknown_key = path
    if ":" in unknown_key:
        return "Put a space after the colon."
    keys = list(iter_key_paths(root, []))
    if parent[1:2] != ["mutable"] and (
        same_name_keys := [key for key in keys if key[-1] == unknown_key]
    ):
        shallowest = min(same_name_keys, key=len)
        return f"Did you mean {'.'.join(shallowest)!r}?"
    siblings = [
        key[-1]
        for key in keys
        if len(key) == len(path)
        and all(pattern in (part, "*") for pattern, part in zip(key, parent, strict=False))
    ]
    return suggest_choice(unknown_key, siblings)


def iter_key_paths(section: type[SettingsModel], prefix: list[str]) -> Iterator[list[str]]:
    """Yield the path of each key in `section` and its subsections, starting with `prefix`."""
    for name, field in section.model_fields.items():
        yield [*prefix, name]
        yield from _iter_nested_key_paths(field.annotation, [*prefix, name])


def _iter_nested_key_paths(annotation: Any, prefix: list[str]) -> Iterator[list[str]]:
    """Yield the key paths of the sections in `annotation`, with "*" for any index or name."""
    origin = get_origin(annotation)
    if not origin and (section := find_section_class(annotation)):
        yield from iter_key_paths(section, prefix)
    for argument in get_args(annotation):
        yield from _iter_nested_key_paths(argument, [*prefix, *["*"] * (origin in (tuple, dict))])
