"""The exception for invalid input, and helpers that format its message."""

from collections.abc import Iterable
from difflib import get_close_matches
from itertools import islice


class InputError(ValueError):
    """Invalid input, as opposed to a fault in fairveil.

    The message is ``"{key}: {reason} {hint}"``, without the parts that are empty.

    Parameters
    ----------
    reason : str
        Why the input is invalid.
    key : str, optional
        The scenario key, argument or file that holds the invalid input.
    hint : str, optional
        How to correct the input.

    Attributes
    ----------
    key, reason, hint : str
        The parts of the message. Their wording can change between releases.

    Examples
    --------
    >>> import fairveil
    >>> try:
    ...     fairveil.load_scenario("german", rounds=0)
    ... except fairveil.InputError as error:
    ...     print(error.key)
    rounds
    """

    def __init__(self, reason: str, *, key: str = "", hint: str = "") -> None:
        self.key, self.reason, self.hint = key, reason, hint
        super().__init__(f"{key}: {self.detail}" if key else self.detail)

    @property
    def detail(self) -> str:
        """The message without the key."""
        return f"{self.reason} {self.hint}" if self.hint else self.reason

    def with_key(self, key: str) -> InputError:
        """Return an error with the same reason and hint under another key.

        Parameters
        ----------
        key : str
            The new key, or an empty string for none.

        Returns
        -------
        InputError
            A new error.
        """
        return InputError(self.reason, key=key, hint=self.hint)


def format_list(names: Iterable[object], max_count: int = 12) -> str:
    """Return up to `max_count` of `names`, quoted and separated by commas."""
    quoted = [repr(str(name)[:60]) for name in islice(names, max_count + 1)]
    return ", ".join(quoted[:max_count]) + (", ..." if len(quoted) > max_count else "")


def suggest_choice(value: object, choices: Iterable[object]) -> str:
    """Return a sentence that offers the choice closest to `value`, or else all `choices`."""
    names = {str(choice).casefold(): str(choice) for choice in choices}
    if matches := get_close_matches(str(value).casefold(), names, 1):
        return f"Did you mean {names[matches[0]]!r}?"
    return f"Use one of {format_list(names.values())}."


def join_with_and(names: list[str]) -> str:
    """Return `names` joined as in a sentence: "a, b and c"."""
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
