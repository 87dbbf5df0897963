"""A guard against assignments to misspelt attributes, which Python would accept silently."""

from difflib import get_close_matches
from functools import cache
from typing import Any

from fairveil.mechanisms.errors import suggest_choice

MISSPELLING_SIMILARITY = 0.85


def check_attribute(instance: object, name: str, allows_new: bool) -> None:
    """Raise an `AttributeError` if `instance` has no public attribute `name`.

    With `allows_new`, only a name close to one of its settable properties is rejected.
    """
    instance_type: Any = type(instance)
    if (message := _find_error(instance_type, name, allows_new)) and name not in vars(instance):
        raise AttributeError(message)


@cache
def _find_error(instance_type: type, name: str, allows_new: bool) -> str:
    """Return the error message for setting `name` on `instance_type`, or "" if it is allowed."""
    if name.startswith("_") or hasattr(instance_type, name):
        return ""
    settable = [
        key
        for key in dir(instance_type)
        if not key.startswith("_")
        and hasattr(member := getattr(instance_type, key, None), "__set__")
        and getattr(member, "fset", True)
    ]
    if allows_new and not get_close_matches(name, settable, 1, MISSPELLING_SIMILARITY):
        return ""
    hint = suggest_choice(name, settable)
    return f"{instance_type.__name__} has no attribute {name!r} to set. {hint}"
