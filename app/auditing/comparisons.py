"""The sentences that compare an audit's methods with its baseline, on the same rows."""

from collections.abc import Iterator, Sequence

from fairveil.auditing.economics_report import get_profit_unit
from fairveil.auditing.judgement import (
    Candidate,
    Outcome,
    find_harms,
    get_group_changes,
    get_objective,
    has_comparable_rate,
    judge_candidates,
    list_candidates,
)
from fairveil.auditing.record import AlternativeRecord
from fairveil.auditing.results import AuditResults
from fairveil.auditing.safeguards import ACCURACY, PROFIT, PROFIT_ALLOWANCE, ClassHarm
from fairveil.mechanisms.errors import format_list, join_with_and
from fairveil.mechanisms.metrics.verdicts import MATERIAL_GAP, Effect
from fairveil.reporting.document import Paragraph
from fairveil.reporting.effects import describe_effects
from fairveil.reporting.formatting import count_money_decimals, format_count, format_money
from fairveil.reporting.run.summary import LABELS

HEADLINES = {
    Outcome.FOUND: "There is a less discriminatory alternative that never sees the group: {names}.",
    Outcome.RULED_OUT: "No model that was tried without the group is better: none narrows the gap "
    "by a point for at most {allowance}{class_clause}.",
    Outcome.INCONCLUSIVE: "This table cannot tell whether a model without the group is better.",
}
ALLOWANCES = {ACCURACY: "a point of accuracy", PROFIT: f"{PROFIT_ALLOWANCE:.0%} of profit"}
RATE_NAMES = {"acceptance": "acceptance", "tpr": "the acceptance of the qualified"}
MAX_HARMED_GROUPS = 6  # Further groups are counted, not named.


def describe_alternatives(results: AuditResults) -> Iterator[Paragraph]:
    """Yield the verdict on the methods without the group, and the figures of the best one."""
    if not (candidates := list_candidates(results)):
        return
    better = [candidate for candidate in candidates if candidate.outcome is Outcome.FOUND]
    names = join_with_and([candidate.method for candidate in better])
    headline = HEADLINES[judge_candidates(candidates)].format(
        names=names,
        allowance=ALLOWANCES[get_objective(results)],
        class_clause=" without harming a class" * any(entry.class_harms for entry in candidates),
    )
    yield Paragraph(headline, strong=True)
    undecided = [candidate for candidate in candidates if candidate.outcome is Outcome.INCONCLUSIVE]
    best, row_count = (better or undecided or candidates)[0], results.record["rows"]["measured"]
    yield Paragraph(f"On the {row_count:,} held-out rows, {_describe_candidate(results, best)}")
    has_economics = get_objective(results) == PROFIT
    for candidate in candidates:
        if candidate is best:
            continue
        if candidate.method == "alternative" and (candidate.is_worse or has_economics):
            prefix = (
                "The saved model has a clear drawback:"
                if candidate.is_worse
                else "As for the saved model,"
            )
            yield Paragraph(f"{prefix} {_describe_candidate(results, candidate, is_first=False)}")
        elif candidate.class_harms and candidate.narrows_gap:
            harms = _describe_class_harms(candidate.class_harms)
            yield Paragraph(f"{candidate.method} narrows the gap too.{harms}")


def describe_retained_policy(record: AlternativeRecord) -> Iterator[str]:
    """Yield sentences on the decline rules and the monotone directions of the alternative."""
    if rules := record.get("decline_if"):
        yield f"It applies your {format_count(len(rules), 'decline rule')}."
    clauses = [
        f"never {verb} with a rise in {format_list(names, len(names))}"
        for verb, direction in (("falls", "up"), ("rises", "down"))
        if (names := [key for key, word in record.get("monotone", {}).items() if word == direction])
    ]
    if clauses:
        yield f"With its other inputs fixed, its score {', and '.join(clauses)}."


def describe_harms(results: AuditResults) -> Iterator[str]:
    """Yield the groups that any method clearly harms, and the methods that level down."""
    is_about_qualified = results.record["settings"]["constraint"] in ("eo", "eop")
    rates = results.filter_available_metrics(["acceptance", *["tpr"] * is_about_qualified])
    for rate in rates:
        yield from _describe_decreases(results, rate)
    if unmatched := [
        method
        for method in results.methods[1:]
        if any(any(find_harms(results, method, rate)) for rate in rates)
        and not has_comparable_rate(results, method)
    ]:
        yield (
            f"Under {join_with_and(unmatched)}, tied scores also change the overall selection rate."
        )
    levelling = [
        method
        for method in results.methods[1:]
        if any(find_harms(results, method, rates[-1]))
        and has_comparable_rate(results, method)
        and all(
            not change.value > MATERIAL_GAP
            for change in get_group_changes(results, method, rates[-1]).values()
        )
    ]
    if levelling:
        yield (
            f"Levelling down: under {join_with_and(levelling)}, {RATE_NAMES[rates[-1]]} rises by a "
            "point "
            "for no group."
        )


def _describe_decreases(results: AuditResults, rate: str) -> Iterator[str]:
    """Yield a sentence on the groups whose `rate` clearly falls under any method, if any do."""
    after_by_group, before_by_group = dict[str, dict[str, float]](), {}
    for method in results.methods[1:]:
        for harm in find_harms(results, method, rate):
            after_by_group.setdefault(harm.group, {})[method] = harm.after
            before_by_group[harm.group] = harm.before
    groups = sorted(
        after_by_group, key=lambda name: min(after_by_group[name].values()) - before_by_group[name]
    )
    parts = [
        f"for {results.format_group(group)}, from {before_by_group[group]:.1%} to "
        + join_with_and(
            [f"{after:.1%} under {method}" for method, after in after_by_group[group].items()]
        )
        for group in groups[:MAX_HARMED_GROUPS]
    ]
    if omitted_count := len(groups) - len(parts):
        parts.append(f"and for {format_count(omitted_count, 'other group')}")
    if parts:
        yield f"{RATE_NAMES[rate].capitalize()} clearly falls {'; '.join(parts)}."


def _describe_candidate(results: AuditResults, candidate: Candidate, is_first: bool = True) -> str:
    """Return sentences on `candidate`'s changes in the gap and in the objective, with caveats.

    The baseline's profit and the allowance are stated only if `is_first`.
    """
    labels = {"gap": f"the {LABELS[results.relevant_gaps[-1]]}"}
    effects = {"gap": candidate.gap_change}
    comparison = results.get_comparison(candidate.method)
    if (comparison.compared != (comparison.numerators | comparison.denominators)).any():
        pair = map(results.format_group, (results.record["protected"], results.record["reference"]))
        labels["gap"] += f" between {' and '.join(pair)}"
    objective, change = get_objective(results), candidate.objective_change
    if change is not None and objective == ACCURACY:
        labels[ACCURACY], effects[ACCURACY] = ACCURACY, change
    text = f"{candidate.method} {describe_effects(effects, labels, with_intervals=True)}."
    if change is None:
        text += f" These labels cannot show what it costs in {objective}."
    elif objective == PROFIT:
        text += _describe_profit_change(results, change, candidate.allowance, is_first)
    if candidate.outcome is Outcome.FOUND and candidate.is_worse:
        allowance = "one point" if objective == ACCURACY else f"{PROFIT_ALLOWANCE:.0%}"
        text += f" That loss may well exceed the {allowance} that is allowed, so weigh it."
    elif (
        candidate.outcome is Outcome.FOUND
        and objective == PROFIT
        and change
        and change.compare_with(-candidate.allowance) < 1
    ):
        text += " These rows cannot rule out a loss above the allowance."
    text += _describe_class_harms(candidate.class_harms)
    if not candidate.has_same_rate:
        text += " Its scores tie too much to match the baseline's selection rate."
    return text


def _describe_profit_change(
    results: AuditResults, change: Effect, allowance: float, is_first: bool
) -> str:
    """Return sentences on `change` in the profit, and if `is_first` on the `allowance`."""
    decimals = count_money_decimals(max(abs(change.value), allowance))
    value, low, high = (format_money(amount, "+", decimals) for amount in change)
    text = f" Profit {get_profit_unit(results)} changes by {value} ({low} to {high})"
    if not is_first:
        return f"{text}."
    profit = results.get_paired_results().estimate("baseline", PROFIT).value
    return (
        f"{text}, from the baseline's {format_money(profit)} on those rows. "
        f"The allowance of {PROFIT_ALLOWANCE:.0%} is a loss of "
        f"{format_money(allowance, '', decimals)}."
    )


def _describe_class_harms(harms: Sequence[ClassHarm]) -> str:
    """Return a sentence on each of `harms`."""
    return "".join(
        f" It clearly harms the class {harm.class_name}: the impact ratio of {harm.group} to "
        f"{harm.reference} falls from {harm.ratio - harm.change.value:.3f} to {harm.ratio:.3f}."
        for harm in harms
    )
