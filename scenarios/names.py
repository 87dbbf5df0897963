"""Normalisation and matching of the names and values that users type."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

from fairveil.mechanisms.errors import InputError, format_list, suggest_choice

# Matches "1.0" and "1,00", but not "1,000", which could be a thousand.
INTEGER_PATTERN = r"^(-?\d+)[.,](?:0|00|0000+)$"
BOOLEAN_WORDS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def normalise_text(value: object) -> str:
    """Return `value` as NFC text with single spaces, and with "1.0" as "1"."""
    text = " ".join(unicodedata.normalize("NFC", str(value)).split())
    return re.sub(INTEGER_PATTERN, r"\1", text)


def casefold_name(value: object) -> str:
    """Return a comparison key that ignores letter case, character width and a final full stop."""
    return unicodedata.normalize("NFKC", normalise_text(value)).casefold().rstrip(".")


def resolve_name(name: object, choices: Iterable[str], key: str, noun: str) -> str:
    """Return the one of `choices` that `name` matches, exactly or else after `casefold_name`.

    If none or several match, raise an `InputError` under `key` that calls a choice a `noun`.
    """
    choices = list(choices)
    if name in choices:
        return str(name)
    matches = [choice for choice in choices if casefold_name(choice) == casefold_name(name)]
    if len(set(matches)) > 1:
        raise InputError(
            f"{str(name)!r} could be {format_list(matches)}.", key=key, hint="Spell one exactly."
        )
    if matches:
        return matches[0]
    raise InputError(
        f"there is no {noun} {str(name)!r}.", key=key, hint=suggest_choice(name, choices)
    )


def resolve_value(name: object, choices: Iterable[str], key: str, noun: str) -> str:
    """Match as `resolve_name` does, but also across boolean spellings such as yes, True and 1."""
    choices = list(choices)
    choice_by_boolean = {BOOLEAN_WORDS.get(casefold_name(choice)): choice for choice in choices}
    if (
        len(choices) == 2
        and set(choice_by_boolean) == {True, False}
        and casefold_name(name) in BOOLEAN_WORDS
    ):
        return choice_by_boolean[BOOLEAN_WORDS[casefold_name(name)]]
    return resolve_name(name, choices, key, noun)


def resolve_names(
    names: Iterable[object], choices: Iterable[str], key: str, noun: str
) -> list[str]:
    """Apply `resolve_name` to each of `names`."""
    choice_list = list(choices)
    return [resolve_name(name, choice_list, key, noun) for name in names]


def resolve_group_values(setting: Any, defaults: Mapping[str, Any], key: str) -> list[Any]:
    """Return a value for each group in `defaults`. `setting` is a scalar or a mapping."""
    if not hasattr(setting, "keys"):
        return [setting] * len(defaults)
    overrides = {
        resolve_name(name, defaults, key, "group"): value for name, value in setting.items()
    }
    if len(overrides) < len(setting):
        raise InputError(
            "a group appears twice, in different spellings.", key=key, hint="Keep one."
        )
    return list((dict(defaults) | overrides).values())
