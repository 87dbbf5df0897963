"""A run and an audit of a lender's policy, relative to `fairveil run adult`."""

import json
import statistics
import tempfile
from pathlib import Path

import pandas as pd
import yaml
from commands import measure_command
from lightgbm import LGBMClassifier

from fairveil.scenarios.generated_mortgages import FORMULAS, generate_applications

ROW_COUNT, TREE_COUNT, REPEAT_COUNT = 30_000, 150, 3
RATIOS = FORMULAS | {"lti": "loan_amount / income"}
MUTABLE = ["loan_amount", "monthly_debt", "income"]
INPUTS = [*MUTABLE, "property_value", "credit_score", "years_employed", *RATIOS]
SCENARIO = {
    "population": {
        "file": "applications.csv",
        "label": "repaid",
        "favourable": "yes",
        "classes": {"race": "White", "sex": "Male"},
        "derived": RATIOS,
        "mutable": MUTABLE,
        "score_kind": "probability",
    },
    "decision_maker": {
        "scorer": "model.txt",
        "thresholds": {"none": 0.85},
        "decline_if": ["dti > 0.5", "ltv > 0.97"],
        "economics": {"exposure": "loan_amount", "gain": 0.06, "loss": 0.35},
    },
}
COMMANDS = (
    "run adult",
    "run lender",
    "run policy.yaml --set regimes=unconstrained",
    "run policy.yaml",
    "audit policy.yaml",
)


def generate_table(first_seed: int) -> pd.DataFrame:
    """Return `ROW_COUNT` generated applications with the columns of `RATIOS`."""
    parts = map(generate_applications, range(first_seed, first_seed + 4))
    return pd.concat(parts).head(ROW_COUNT).eval(f"lti = {RATIOS['lti']}")


def write_policy(directory: Path) -> None:
    """Write the table, a model that was fitted to other applications, and the scenario."""
    generate_table(10).to_csv(directory / "applications.csv", index=False)
    training = generate_table(20)
    model = LGBMClassifier(n_estimators=TREE_COUNT, verbose=-1)
    model.fit(training[INPUTS], training["repaid"]).booster_.save_model(directory / "model.txt")
    (directory / "policy.yaml").write_text(yaml.dump(SCENARIO))


def run_benchmark() -> None:
    """Print the median time of each of `COMMANDS`, and each run's shortfall in utility."""
    print(f"\nA lender's policy: {ROW_COUNT:,} rows, {TREE_COUNT} trees, and three ratios")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        write_policy(directory)
        seconds = {command: [] for command in COMMANDS}
        for _ in range(1 + REPEAT_COUNT):  # the first repetition compiles
            for index, command in enumerate(COMMANDS):
                arguments = f"{command} --out result-{index} --overwrite"
                seconds[command].append(measure_command(arguments, directory, "cache")[0])
        medians = [statistics.median(seconds[command][1:]) for command in COMMANDS]
        for index, (command, median) in enumerate(zip(COMMANDS, medians, strict=True)):
            path, shortfall = directory / f"result-{index}" / "run.json", ""
            if path.exists():
                fits = json.loads(path.read_text())["fits"]
                means = [fit["search"].get("mean", 0) for fit in fits if "search" in fit]
                shortfall = f", mean shortfall {statistics.fmean(means):.4f}"
            print(f"  {command:50}{median:7.2f} s {median / medians[0]:5.1f}x{shortfall}")
