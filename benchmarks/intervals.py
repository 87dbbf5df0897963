"""Coverage of confidence intervals, and rates of verdicts, over independently generated tables.

python benchmarks/intervals.py --tables 200 --rows 1000 5000
"""

import argparse
from itertools import product

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy import special

import fairveil

ROLES = {"label": "repaid", "favourable": 1, "group": "sex"}
SPLITS = ("random", "fixed", "none")
REGIMES = ["unconstrained", "public", "private", "pfa"]
VERDICT_MEASURES = ["dp_gap", "welfare", "acceptance"]
# Each of these gives an avoidable DP gap of about 15 percentage points.
INCOME_GAP, PROXY_WEIGHT = 6.3, 0.38


def generate_table(row_count: int, seed: int, income_gap: float) -> pd.DataFrame:
    """Return applications whose groups differ only by `income_gap`, and by an irrelevant proxy."""
    rng = np.random.default_rng([seed, row_count])
    is_female = rng.random(row_count) < 0.5
    income = rng.normal(42 - income_gap * is_female, 10).round(1)
    debts = rng.integers(0, 8, row_count)
    log_odds = (income - 38) / 8 - (debts - 3.5) / 3
    return pd.DataFrame({
        "sex": np.where(is_female, "female", "male"),
        "income": income,
        "debts": debts,
        "log_odds": log_odds,
        "proxy": rng.normal(1 - 2 * is_female, 1).round(2),
        "repaid": (rng.random(row_count) < special.expit(log_odds)).astype(int),
        "is_test": rng.random(row_count) < 0.3,
    })  # fmt: skip


def run_table(row_count: int, split: str, income_gap: float, seed: int) -> pd.DataFrame:
    """Return every interval of one run: for the regimes' differences, overall and by group."""
    table = generate_table(row_count, seed, income_gap)
    columns, population, decision_maker = ["income", "debts"], {"mutable": ["income"]}, {}
    if split == "fixed":
        columns.append("is_test")
        population["held_out"] = "is_test"
    if split == "none":
        columns, decision_maker = ["log_odds"], {"thresholds": {"none": 0}}
        population = {"score": "log_odds", "score_kind": "logit"}
    result = fairveil.run(
        table[["sex", "repaid", *columns]],
        population=ROLES | population | {"protected": "female", "reference": "male"},
        decision_maker=decision_maker,
        # Without a gap, only the constraint's own effect is of interest.
        regimes=REGIMES if income_gap else REGIMES[:2],
        rounds=3,
    )
    parts = [
        method(over).assign(over=over)
        for method, over in product(
            (result.differences, result.group_differences), ("mean", "last")
        )
    ]
    return pd.concat(parts).fillna({"group": ""})


def audit_table(row_count: int, proxy_weight: float, seed: int) -> dict[str, float]:
    """Audit a score with `proxy_weight` on the proxy, for groups that do not differ.

    An audit always has one split, so a fixed one would be the same experiment.
    """
    table = generate_table(row_count, seed, 0)
    table["score"] = table.pop("log_odds") + proxy_weight * table["proxy"]
    audit = fairveil.audit(
        table, **ROLES, drop=["is_test"], score="score", score_kind="logit", threshold=0, folds=0
    )
    return {
        "found": audit.alternative_verdict == "found",
        "ruled_out": audit.alternative_verdict == "ruled out",
        "alternative_is_better": audit.alternative_is_better,
    } | dict(
        zip(("value", "low", "high"), audit.estimate("alternative", "dp_gap_change"), strict=True)
    )


def summarise_runs(intervals: pd.DataFrame) -> dict[str, object]:
    """Return the coverage of `intervals`, and how often the constraint's effect excludes 0."""
    keys = ["over", "regime", "baseline", "group", "measure"]
    mean = intervals.groupby(keys)["difference"].transform("mean")
    intervals = intervals.assign(
        covers=mean.between(intervals["low"] - 1e-9, intervals["high"] + 1e-9),
        is_clear=(intervals["low"] > 0) | (intervals["high"] < 0),
    )
    coverage = intervals.groupby(keys)["covers"].mean()
    constraint = intervals.query(
        "over == 'mean' and regime == 'public' and group == '' and measure in @VERDICT_MEASURES"
    ).groupby("measure")
    return {
        "intervals": len(coverage),
        "median coverage": coverage.median(),
        "lowest coverage": coverage.min(),
        "lowest for a gap or welfare": coverage.loc[:, :, :, "", ["dp_gap", "welfare"]].min(),
        "under 0.9": coverage[coverage < 0.9].round(2).to_dict(),
        "mean effect": constraint["difference"].mean().round(4).to_dict(),
        "called clear": constraint["is_clear"].mean().to_dict(),
    }


def main() -> None:
    """Print the results of each combination of table size, split and true effect."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=int, default=200)
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 5000])
    parser.add_argument("--only", choices=["run", "audit"])
    parser.add_argument("--workers", type=int, default=-1)
    options = parser.parse_args()
    seeds = range(options.tables)
    with Parallel(options.workers) as parallel:
        for case in (
            product(options.rows, SPLITS, (INCOME_GAP, 0)) if options.only != "audit" else ()
        ):
            intervals = pd.concat(parallel(delayed(run_table)(*case, seed) for seed in seeds))
            print("run", case, summarise_runs(intervals.reset_index(drop=True)), flush=True)
        for case in product(options.rows, (PROXY_WEIGHT, 0)) if options.only != "run" else ():
            audits = pd.DataFrame(parallel(delayed(audit_table)(*case, seed) for seed in seeds))
            mean = audits["value"].mean()
            audits["covers"] = (audits["low"] <= mean) & (mean <= audits["high"])
            print("audit", case, audits.mean().round(3).to_dict(), flush=True)


if __name__ == "__main__":
    main()
