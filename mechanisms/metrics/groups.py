"""Selection of the groups that enter gaps, constraints and the four-fifths verdict."""

import re
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from fairveil.mechanisms.errors import InputError, format_list
from fairveil.mechanisms.typing import Bools, Floats

MIN_GROUP_SIZE = 30  # in people
INTERSECTION_SEPARATOR = " & "
UNKNOWN_NAME = re.compile(
    r"\b(unknown|not (known|available|provided|applicable|reported|stated|disclosed)|unavailable"
    r"|undisclosed|refused|prefers? not to|declined? to|dont know|no answer)\b|^(n a|missing)$"
)


def is_unknown_name(name: object) -> bool:
    """Return whether a group's name, or any part of an intersection's, means an unknown value."""
    parts = name if isinstance(name, tuple) else str(name).split(INTERSECTION_SEPARATOR)
    texts = (re.sub(r"[\W_]+", " ", re.sub("['’]", "", str(part).casefold())) for part in parts)
    return any(UNKNOWN_NAME.search(text.strip()) for text in texts)


def check_known_groups(names: Iterable[object], is_unknown: Bools, key: str) -> None:
    """Raise an `InputError` about `key` unless at least two groups are known."""
    if np.count_nonzero(~is_unknown) < 2:
        unknown_names = [name for name, flag in zip(names, is_unknown, strict=True) if flag]
        raise InputError(
            f"{format_list(unknown_names)} would enter no gap, which leaves fewer than two groups "
            "to "
            "compare.",
            key=key,
            hint="Give an empty list to compare them all.",
        )


def select_compared(
    person_counts: ArrayLike, min_size: int = MIN_GROUP_SIZE, is_unknown: ArrayLike = False
) -> Bools:
    """Return the mask of the groups that enter a gap.

    Unknown groups never do, and groups under `min_size` only if fewer than two are larger. Beside
    one large group, those enter that have at least half as many people as the next largest.
    """
    is_known = np.logical_not(is_unknown)
    sizes = np.where(is_known, person_counts, -1)
    large_count = np.count_nonzero(sizes >= min_size)
    if large_count == 1 and len(sizes) > 1:
        return sizes >= np.sort(sizes)[-2] / 2
    return sizes >= (min_size if large_count else 0)


class GroupComparison(NamedTuple):
    """The groups that the measures compare.

    The impact ratio is the lowest rate among `numerators` over the highest among `denominators`.
    Both masks equal `compared` unless the user names the protected or the reference group.
    """

    protected: int
    reference: int
    compared: Bools
    numerators: Bools
    denominators: Bools

    @classmethod
    def from_rates(
        cls,
        favourable_rates: Floats,
        compared: Bools,
        protected: int | None = None,
        reference: int | None = None,
        key: str = "reference",
    ) -> Self:
        """Build a comparison of the groups in the mask `compared`.

        `protected` and `reference` default to the groups with the lowest and the highest of
        `favourable_rates`. `key` names the input in the error that is raised if they are equal.
        """
        if protected is not None and protected == reference:
            raise InputError("it is the protected group.", key=key, hint="Name another.")
        indexes = np.arange(len(compared))
        numerators, denominators = (
            compared & (indexes != other) if explicit is None else indexes == explicit
            for explicit, other in ((protected, reference), (reference, protected))
        )
        ranking = np.argsort(favourable_rates, kind="stable").tolist()
        lowest = next(group for group in ranking if numerators[group])
        highest = next(group for group in ranking[::-1] if denominators[group] and group != lowest)
        return cls(lowest, highest, compared, numerators, denominators)

    @classmethod
    def from_group_count(cls, group_count: int) -> Self:
        """Return the comparison in which every group enters every measure."""
        return cls.from_rates(np.zeros(group_count), np.ones(group_count, bool))

    def find_ratio_groups(self, acceptance: Floats) -> tuple[int, int]:
        """Return the indexes of the impact ratio's numerator and denominator."""
        lowest = int(np.where(self.numerators, acceptance, np.inf).argmin())
        is_candidate = self.denominators & (np.arange(len(acceptance)) != lowest)
        return lowest, int(np.where(is_candidate, acceptance, -np.inf).argmax())
