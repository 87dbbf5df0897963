"""The glossary at the end of a report: each term's meaning, and which direction is better."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import fields, is_dataclass
from typing import Any

from fairveil.reporting.document import Block, Glossary
from fairveil.scenarios.regimes import REGIMES

TERMS = {name: regime.description for name, regime in REGIMES.items()} | {
    "today": "The rule without a constraint, applied without noise, before anyone moves.",
    "Negligible": "Of an effect: its 95% interval lies within 1 point of 0, or 0.2 for welfare and "
    "the bad rate. For profit, within the gain on 2 good loans in 1,000 applications.",
    "Inconclusive": "The 95% interval is too wide to tell.",
    "dp": "Demographic parity: all groups are accepted at the same rate.",
    "eop": "Equal opportunity: the qualified of all groups are accepted at the same rate.",
    "eo": "Equalised odds: the same, and for the unqualified too.",
    "pp": "Predictive parity: in all groups, the same share of the accepted is qualified.",
    "Points": "Of a difference, percentage points. In an exploration, a point is one value for "
    "each uncertain key.",
    "Agents": "The simulated applicants.",
    "Replicates": "Repeats of the simulation, each with its own split of the rows and its own "
    "draws.",
    "Qualified": "Having the favourable label. In a run, a move can change that.",
    "Acceptance": "The share who are accepted. Compare it before the gaps, since accepting "
    "everyone has no gap.",
    "DP gap": "The highest group's acceptance rate less the lowest's. Lower is better.",
    "DP, signed": "The protected group's acceptance rate less the reference group's. Nearer 0 is "
    "better.",
    "EO gap": "The gap in acceptance among the qualified, plus that among the unqualified. Lower "
    "is better.",
    "EO, larger side": "The larger of the gaps among the qualified and the unqualified. Lower is "
    "better.",
    "TPR": "The share of the qualified who are accepted. Higher is better, and a lower gap in it.",
    "Recall": "The share of the qualified who are accepted. Higher is better.",
    "FNR": "The share of the qualified who are rejected. Lower is better.",
    "FPR": "The share of the unqualified who are accepted. Lower is better.",
    "Precision": "The share of the accepted who are qualified. Higher is better.",
    "PP gap": "The gap in the share of the accepted who are qualified. Lower is better.",
    "Accuracy": "The share of decisions that match qualification. Higher is better, and a lower "
    "gap in it.",
    "By chance": "The gap that groups of these sizes would show if they did not differ at all.",
    "Impact ratio": "The lowest group's acceptance rate over the highest's, unless you name "
    "the protected or the reference group. Nearer 1 is better.",
    "Disparate impact": "The protected group's acceptance rate over the reference group's. Nearer "
    "1 is better.",
    "Four-fifths": "It passes if the impact ratio's 95% interval is wholly above 0.8, and fails "
    "if it is wholly below. A rule that accepts over 99% or under 1% gets no verdict.",
    "Welfare": "The share of all applicants who are both qualified and accepted. It is not money "
    "or well-being, and it ignores the unqualified who are accepted. Higher is better.",
    "Net welfare": "Welfare less the mean cost of moving. Higher is better.",
    "Cost": "What applicants spend on changing their features, on average. Being accepted is "
    "worth 1. Lower is better.",
    "Cost weight": "How dear it is to change features. Four times the weight halves how far "
    "people go, at the usual cost.",
    "Burden": "What it would cost a qualified applicant to reach the threshold, on average. Under "
    "limits on moves it is at most 1, the worth of acceptance. Lower is better.",
    "Newly accepted": "The share of a group whom one regime accepts in the last round and the "
    "other rejects, with the same luck. Newly rejected is the reverse.",
    "No recourse": "The share of a group that is rejected, and has no move to the threshold that "
    "is worth its cost. Lower is better.",
    "Moved": "The share who changed a feature by enough to raise a score.",
    "True belief": "Applicants' mean belief in the mechanism that really applies. It is neither "
    "good nor bad.",
    "Noise": "How far a decision is blurred around its threshold, as applicants see it.",
    "Improvement": "The share of a move that makes an applicant really more qualified.",
    "Update rate": "How fast applicants learn from a decision.",
    "Turnover": "The share of applicants who are replaced by newcomers after each round.",
    "sd": "A standard deviation of the scores.",
    "Reach": "The gain in score that costs as much as acceptance is worth.",
    "Threshold shift": "How far a capacity has raised every threshold, in sd.",
    "Lasting change": "The mean change in score that outcomes have caused so far, in sd. Higher "
    "is better.",
    "Bad rate": "The share of the accepted who are not qualified. Lower is better.",
    "Profit": "The gain on the qualified who are accepted, less the loss on the others accepted, "
    "divided by all applicants. With an exposure, each loan counts at the amount applied for. "
    "Higher is better.",
    "Worst-off group": "The group with the lowest welfare. Higher is better.",
    "Worst regret": "The most that a choice falls short of the best one, under any of the "
    "assumptions tried. Lower is better.",
    "Frontier": "The options that no other beats on both measures.",
    "AUC": "How well a score tells two groups apart: 0.5 is chance, and 1 is perfectly.",
    "Proxies": "Features from which the group can be guessed.",
    "Held out": "On rows that were kept out of the fitting.",
}


def build_glossary(blocks: Iterable[Block], extra_terms: dict[str, str]) -> Glossary:
    """Return the entries of `TERMS` and `extra_terms` whose term appears in `blocks`."""
    text = "\n".join(dict.fromkeys(_iter_strings(list(blocks)))).replace("held-out", "held out")
    return Glossary({
        term: meaning
        for term, meaning in (extra_terms | TERMS).items()
        if re.search(rf"\b{re.escape(term)}\b", text, re.IGNORECASE if term[0].isupper() else 0)
    })  # fmt: skip


def _iter_strings(value: Any) -> Iterator[str]:
    """Yield every string within `value`, recursing into dataclasses and containers."""
    if is_dataclass(value):
        value = [getattr(value, field.name) for field in fields(value)]
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _iter_strings(child)
