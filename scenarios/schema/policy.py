"""The settings of a lender's policy beside its model: formulas, decline rules and economics."""

import re
from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.formulas.formula import MAX_FORMULA_LENGTH, Formula
from fairveil.scenarios.names import casefold_name
from fairveil.scenarios.schema.fields import Distinct, Names, Positive, SettingsModel, Text

DERIVED_KEY, RULES_KEY = "population.derived", "decision_maker.decline_if"
EXPOSURE_KEY = "decision_maker.economics.exposure"
MAX_RATE = 2  # of a gain or a loss per unit of exposure
MAX_FORMULAS = 100  # derived features, and likewise decline rules

QUOTED = r"""(?:`[^`]*`|'[^']*'|"[^"]*")"""
CONJUNCTION = re.compile(rf"{QUOTED}|(\s+(?:and|or)\s+|[&|]+)", re.IGNORECASE)
COMPARISON_SYMBOL = re.compile(rf"{QUOTED}|([<>=!]=|[<>=])")


class ConditionText(NamedTuple):
    """The two sides of one comparison in a decline rule."""

    left: str
    symbol: str
    right: str


class EconomicsSettings(SettingsModel):
    """What an accepted good loan earns and a bad one loses, per unit of any `exposure` column."""

    exposure: Text | None = None
    gain: Positive
    loss: Positive

    @model_validator(mode="after")
    def _check_rates(self) -> Self:
        """Reject a percentage in place of a rate."""
        for name, rate in (("gain", self.gain), ("loss", self.loss)):
            if self.exposure and rate > MAX_RATE:
                raise InputError(
                    f"{rate:g} is a multiple of the exposure, and the limit is {MAX_RATE}.",
                    key=f"decision_maker.economics.{name}",
                    hint=f"Write {rate:g}% as {rate / 100:g}, or give the exposure in money.",
                )
        return self


def parse_formulas(texts: Mapping[str, str]) -> dict[str, Formula]:
    """Parse `population.derived`, and list each formula after those that it reads."""
    names = {casefold_name(name): name for name in texts}
    if len(names) < len(texts):
        raise InputError("a name appears twice, in different spellings.", key=DERIVED_KEY)
    formulas = {
        name: Formula.from_text(text, f"{DERIVED_KEY}.{name}") for name, text in texts.items()
    }
    dependencies = {}
    for name, formula in formulas.items():
        if not formula.columns:
            raise InputError("the formula reads no column.", key=f"{DERIVED_KEY}.{name}")
        keys = map(casefold_name, formula.columns)
        dependencies[name] = [names[key] for key in keys if key in names]
    try:
        return {name: formulas[name] for name in TopologicalSorter(dependencies).static_order()}
    except CycleError as error:
        cycle = " needs ".join(map(repr, reversed(error.args[1])))
        raise InputError(f"the formulas form a cycle: {cycle}.", key=DERIVED_KEY) from None


def split_conditions(rule: str) -> list[ConditionText]:
    """Return the comparisons of the decline rule `rule`, which `and` joins."""
    if len(rule) > MAX_FORMULA_LENGTH:
        raise InputError(
            f"a rule has {len(rule):,} characters, and the limit is {MAX_FORMULA_LENGTH:,}.",
            key=RULES_KEY,
        )
    texts, conjunctions = _split_outside_quotes(rule, CONJUNCTION)
    if any(word.lower().strip() == "or" or "|" in word for word in conjunctions):
        raise InputError(
            f"{rule[:80]!r} has an 'or'.",
            key=RULES_KEY,
            hint="List each side as a rule of its own, or put a category's name in quotes.",
        )
    conditions = []
    for text in texts:
        sides, symbols = _split_outside_quotes(_strip_parentheses(text), COMPARISON_SYMBOL)
        if len(symbols) != 1 or not all(sides):
            raise InputError(
                f"{text[:80]!r} is not one comparison.",
                key=RULES_KEY,
                hint="Write it as 'dti > 0.5', 'bankrupt == yes' or 'dti > 0.4 and fico < 620'.",
            )
        symbol = "==" if symbols == ["="] else symbols[0]
        conditions.append(ConditionText(sides[0], symbol, sides[1]))
    return conditions


def _split_outside_quotes(text: str, pattern: re.Pattern[str]) -> tuple[list[str], list[str]]:
    """Return the parts of `text` between the matches of group 1 of `pattern`, and those matches."""
    matches = [match for match in pattern.finditer(text) if match[1]]
    starts = [0, *(match.end() for match in matches)]
    stops = [*(match.start() for match in matches), len(text)]
    parts = [text[start:stop].strip() for start, stop in zip(starts, stops, strict=True)]
    return parts, [match[1] for match in matches]


def _strip_parentheses(text: str) -> str:
    """Return `text` without a pair of parentheses that encloses all of it."""
    depth = 0
    for character in text[:-1]:
        depth += (character == "(") - (character == ")")
        if not depth:
            return text
    return text[1:-1]


def _validate_formulas(texts: dict[str, str]) -> dict[str, str]:
    """Return `texts`, which must be formulas without a cycle."""
    parse_formulas(texts)
    return texts


def _validate_rules(rules: tuple[str, ...]) -> tuple[str, ...]:
    """Return `rules`, each of which must consist of comparisons."""
    for rule in rules:
        split_conditions(rule)
    return rules


def _parse_direction(value: Any) -> Any:
    """Convert the 1 and -1 of the boosting libraries to "up" and "down"."""
    text = str(value).strip().lower()
    return {"1": "up", "+1": "up", "-1": "down"}.get(text, text)


Formulas = Annotated[
    dict[Text, Text], Field(max_length=MAX_FORMULAS), AfterValidator(_validate_formulas)
]
RuleTexts = Annotated[
    Names, Field(max_length=MAX_FORMULAS), Distinct, AfterValidator(_validate_rules)
]
Direction = Annotated[Literal["up", "down"], BeforeValidator(_parse_direction)]
