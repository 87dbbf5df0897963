"""Formatting of numbers and counts."""

import math
from collections.abc import Mapping


def format_number(value: float | str | None, sign: str = "") -> str:
    """Format `value` to three decimals, or as "undefined". `sign` is a format option, like "+"."""
    value = math.nan if value is None else float(value)
    return "undefined" if math.isnan(value) else f"{value:{sign}z.3f}"


def format_significant(value: float, sign: str = "") -> str:
    """Format `value` to three decimals, or to two significant digits if it is below 0.01."""
    if math.isnan(value) or not 1e-9 < abs(value) < 0.00995:
        return format_number(value, sign)
    return f"{value:{sign}.{min(1 - math.floor(math.log10(abs(value))), 6)}f}"


def count_money_decimals(magnitude: float) -> int:
    """Return the decimals for amounts of about `magnitude`: 0 from 100, 2 from 1, else 3 digits."""
    magnitude = abs(magnitude)
    if magnitude >= 99.995:
        return 0
    return min(2 - math.floor(math.log10(magnitude)), 6) if 0 < magnitude < 1 else 2


def format_money(amount: float | str | None, sign: str = "", decimals: int | None = None) -> str:
    """Format `amount` as "1,234" or "12.34", or as "undefined". `sign` is a format option."""
    amount = math.nan if amount is None else float(amount)
    if math.isnan(amount):
        return "undefined"
    decimals = count_money_decimals(amount) if decimals is None else decimals
    return f"{amount:{sign}z,.{decimals}f}"


def format_measure(measure: str, value: float | str | None) -> str:
    """Format a `value` of `measure`: as money for profit, and otherwise to three decimals."""
    return format_money(value) if measure == "profit" else format_number(value)


def format_percent(share: float) -> str:
    """Format `share` as an integer percentage, without rounding it to 0% or 100%."""
    if math.isnan(share):
        return "undefined"
    return "<1%" if 0 < share < 0.005 else ">99%" if 0.995 <= share < 1 else f"{share:.0%}"


def format_range(low: float, high: float) -> str:
    """Format an interval as "`low` to `high`", or return "" if `low` is NaN."""
    return "" if math.isnan(low) else f"{low:z.3f} to {high:z.3f}"


def format_interval(low: float, high: float) -> str:
    """Format an interval for a table: with a dash, or with "to" if `low` is negative."""
    return format_range(low, high).replace(" to ", "–" if low >= 0 else " to ")


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, in the plural unless `count` is 1."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_by_group(values: Mapping[str, object], max_groups: int = 6) -> str:
    """List up to `max_groups` of `values` as "group: value", and count the others."""
    entries = [f"{group}: {value}" for group, value in values.items()][:max_groups]
    omitted_count = len(values) - len(entries)
    return ", ".join(entries) + (
        f" and {format_count(omitted_count, 'other group')}" if omitted_count else ""
    )
