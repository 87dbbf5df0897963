"""The sentences and tables on an audit's bad rates and profits."""

import math
from collections.abc import Iterator

from fairveil.auditing.results import AuditResults
from fairveil.mechanisms.metrics.verdicts import Effect
from fairveil.reporting.document import TextTable
from fairveil.reporting.effects import describe_effects
from fairveil.reporting.formatting import count_money_decimals, format_money

MAX_GROUPS = 12
HEADINGS = {
    "bad_rate": "Bad rate",
    "bad_rate_change": "Change, in points",
    "profit": "Profit",
    "profit_change": "Change in profit",
}


def _format_estimate(metric: str, estimate: Effect) -> str:
    """Format `estimate` as "value (low to high)", in the unit of `metric`."""
    sign = "+" * metric.endswith("_change")
    if metric.startswith("profit"):
        decimals = count_money_decimals(max(map(abs, estimate)))
        value, low, high = (format_money(amount, sign, decimals) for amount in estimate)
    else:
        value, low, high = (f"{100 * rate:{sign}z.1f}" + "%" * (not sign) for rate in estimate)
    if math.isnan(estimate.value):
        return "undefined"
    return value + f" ({low} to {high})" * (estimate.low < estimate.high)


def get_profit_unit(results: AuditResults) -> str:
    """Return the phrase for the denominator of the profit."""
    has_missing_labels = "labelled" in results.get_sample_record()
    return "per applicant" + " with a known outcome" * has_missing_labels


def describe_baseline(results: AuditResults) -> str:
    """Return the sentence on the baseline's bad rate and any profit, or "" without labels."""
    texts = {
        metric: _format_estimate(metric, results.estimate("baseline", metric))
        for metric in results.filter_available_metrics(["bad_rate", "profit"])
    }
    if not texts:
        return ""
    text = f" The bad rate among those accepted is {texts['bad_rate']}"
    if "profit" in texts:
        text += f", and the profit {get_profit_unit(results)} is {texts['profit']}"
    return f"{text}."


def describe_changes(results: AuditResults, method: str) -> Iterator[str]:
    """Yield the predicates on `method`'s changes in the bad rate and in profit, with economics."""
    if results.filter_available_metrics(["profit_change"]):
        change = results.estimate(method, "bad_rate_change")
        yield describe_effects({"bad_rate": change}, {"bad_rate": "the bad rate"})
        amount = _format_estimate("profit_change", results.estimate(method, "profit_change"))
        yield f"changes the profit {get_profit_unit(results)} by {amount}"


def build_tables(results: AuditResults) -> Iterator[TextTable]:
    """Yield the bad rate and any profit by method, and by group under the baseline."""
    metrics = results.filter_available_metrics(HEADINGS)
    if not (levels := [metric for metric in metrics if not metric.endswith("_change")]):
        return
    subject = "Bad rate and profit" if "profit" in metrics else "Bad rate"
    caption = "The bad rate is the share of those accepted whose outcome is unfavourable. "
    caption += f"Profit is {get_profit_unit(results)}. " * ("profit" in metrics)
    caption += "In brackets are 95% intervals."
    # Without labels for rejected rows, the outcomes of other decisions are unknown.
    if metrics != levels:
        paired = results.get_paired_results()
        rows = [
            [method]
            + [
                _format_estimate(metric, paired.estimate(method, metric))
                if method != "baseline" or metric in levels
                else ""
                for metric in metrics
            ]
            for method in results.methods
        ]
        header = ["", *map(HEADINGS.__getitem__, metrics)]
        yield TextTable(f"{subject} on the held-out rows", header, rows, caption)
    table = results.get_group_metrics("baseline")
    rows = [
        [results.format_group(group)]
        + [_format_estimate(metric, Effect(*table.loc[group, metric])) for metric in levels]
        for group in results.list_largest_groups(MAX_GROUPS)
    ]
    header = ["", *map(HEADINGS.__getitem__, levels)]
    yield TextTable(f"{subject} under the baseline", header, rows, caption * (metrics == levels))
