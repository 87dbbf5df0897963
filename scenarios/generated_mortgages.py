"""Generated mortgage applications, and the model that the bundled `lender` scenario applies.

The parameters are invented round numbers, and describe no real lender or population. The groups
differ in income, credit score and deposit. Repayment depends on the finances alone.
"""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import lightgbm
    import pandas as pd

ROW_COUNT, APPLICATION_SEED, TRAINING_SEED = 8_000, 0, 1
# By race: the share of applications, and the shifts in log income, credit score and loan to value.
RACES = {
    "White": (0.55, 0.0, 0, 0.0),
    "Hispanic": (0.18, -0.15, -15, 0.03),
    "Black": (0.15, -0.2, -30, 0.04),
    "Asian": (0.12, 0.1, 10, -0.02),
}
FORMULAS = {"ltv": "loan_amount / property_value", "dti": "12 * monthly_debt / income"}
# The model's inputs, with the direction in which each moves the probability of repayment.
MONOTONE_DIRECTIONS = {"credit_score": 1, "income": 1, "years_employed": 1, "ltv": -1, "dti": -1}


def generate_applications(seed: int = APPLICATION_SEED) -> pd.DataFrame:
    """Return `ROW_COUNT` applications. Each has an outcome, even if a lender would decline it."""
    import pandas as pd  # imported late, so that validating a scenario stays fast

    rng = np.random.default_rng(seed)
    shares, income_shifts, score_shifts, ltv_shifts = np.array(list(RACES.values())).T
    races = rng.choice(len(RACES), ROW_COUNT, p=shares)
    is_female = rng.random(ROW_COUNT) < 0.45
    age = rng.triangular(21, 35, 85, ROW_COUNT).round()
    income = np.exp(rng.normal(11.4 + income_shifts[races] - 0.1 * is_female, 0.4)).round(-3)
    property_value = (income * np.exp(rng.normal(1.3, 0.25, ROW_COUNT))).round(-3)
    loan_share = rng.normal(0.8 + ltv_shifts[races], 0.11).clip(0.3, 1.1)
    credit_score = rng.normal(720 + score_shifts[races] + 0.5 * (age - 45), 50)
    table = pd.DataFrame({
        "race": np.array(list(RACES))[races],
        "sex": np.where(is_female, "Female", "Male"),
        "age": age.astype(int),
        "credit_score": credit_score.clip(300, 850).round().astype(int),
        "years_employed": (rng.beta(1, 3, ROW_COUNT) * (age - 18)).round().astype(int),
        "income": income.astype(int),
        "monthly_debt": (income / 12 * rng.gamma(14, 0.025, ROW_COUNT)).round(-1).astype(int),
        "property_value": property_value.astype(int),
        "loan_amount": (property_value * loan_share).round(-3).astype(int),
    })  # fmt: skip
    table = table.assign(**{name: table.eval(text).round(4) for name, text in FORMULAS.items()})
    log_odds = table.eval(
        "2.5 + (credit_score - 720) / 60 - 4 * (ltv - 0.8) - 5 * (dti - 0.35)"
        " + 0.4 * log(income / 90000) + 0.2 * log((1 + years_employed) / 6)"
    )
    return table.assign(repaid=np.where(rng.logistic(size=ROW_COUNT) < log_odds, "yes", "no"))


def fit_lender_model() -> lightgbm.Booster:
    """Fit the model that `bundled/lender-model.txt` stores, on applications of another seed."""
    import lightgbm

    table = generate_applications(TRAINING_SEED)
    rows = lightgbm.Dataset(table[list(MONOTONE_DIRECTIONS)], table["repaid"] == "yes")
    parameters = {
        "objective": "binary",
        "num_leaves": 6,
        "monotone_constraints": list(MONOTONE_DIRECTIONS.values()),
        "deterministic": True,
        "num_threads": 1,
        "verbose": -1,
    }
    return lightgbm.train(parameters, rows, num_boost_round=60)
