"""Disclosure regimes: what the decision-maker applies, and what applicants know of it."""

from dataclasses import dataclass
from typing import Literal

TODAY = "today"  # the unconstrained rule without noise or moves, which reports show first


@dataclass(frozen=True)
class Regime:
    """A disclosure regime. Its fields are independent, so any combination can be simulated.

    `constraint` is "none" if one threshold applies to all groups. Otherwise the true mechanism
    applies, and applicants know it ("public"), believe that there is none ("private"), or know
    only the candidates ("pfa"). With `blind`, the scorer is refitted without the sensitive columns
    and their proxies. `compared_with` names the regimes that reports contrast this one with.
    """

    description: str
    constraint: Literal["none", "public", "private", "pfa"]
    blind: bool = False
    compared_with: tuple[str, ...] = ()


REGIMES = {
    "unconstrained": Regime("One threshold for all, and agents know it.", "none"),
    "public": Regime(
        "The constraint applies, and agents know its thresholds.",
        "public",
        compared_with=("unconstrained",),
    ),
    "private": Regime(
        "The constraint applies, but agents believe that there is none.",
        "private",
        compared_with=("public",),
    ),
    "pfa": Regime(
        "Only the candidate constraints are published. Agents learn from their decisions.",
        "pfa",
        compared_with=("public", "private"),
    ),
    "rawlsian": Regime(
        "The scorer is refitted without the sensitive columns and their proxies.",
        "none",
        blind=True,
        compared_with=("public",),
    ),
}


def find_baseline(regimes: list[str]) -> str:
    """Return the one of `regimes` that others are compared with: the first in `REGIMES`."""
    return next(name for name in REGIMES if name in regimes)
