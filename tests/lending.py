"""Generated mortgage applications with engineered ratios, and a lender's model for them."""

import numpy as np
import pandas as pd
from scipy.special import expit

FORMULAS = {"ltv": "loan / value", "dti": "debt / income", "lti": "loan / income"}
INPUTS = ["loan", "value", "income", "debt", "history", *FORMULAS]
RULES = ["dti > 0.5", "ltv > 1"]
ECONOMICS = {"exposure": "loan", "gain": 0.08, "loss": 0.35}
ROLES = {"label": "repaid", "favourable": 1, "group": "race", "sensitive": ["sex", "age"]}


def add_ratios(table):
    """Return `table` with the columns of `FORMULAS` computed by pandas."""
    return table.assign(**{name: table.eval(formula) for name, formula in FORMULAS.items()})


def find_declined(table):
    """Return the mask of the rows that `RULES` decline, computed by pandas."""
    return table.eval(" or ".join(RULES))


def make_applications(row_count, seed=0):
    """Return applications whose amounts are multiples of 1,000, and debts of 100."""
    rng = np.random.default_rng(seed)
    is_minority = rng.random(row_count) < 0.35
    income = np.exp(rng.normal(11.2 - 0.2 * is_minority, 0.35)).round(-3)
    value = (income * np.exp(rng.normal(1.2, 0.25, row_count))).round(-3)
    table = pd.DataFrame({
        "race": np.where(is_minority, "Black", "White"),
        "sex": rng.choice(["Female", "Male"], row_count),
        "age": rng.integers(21, 80, row_count),
        "income": income,
        "value": value,
        "loan": (value * rng.normal(0.8 + 0.04 * is_minority, 0.12).clip(0.3)).round(-3),
        "debt": (income * rng.gamma(7, 0.045 + 0.005 * is_minority)).round(-2),
        "history": rng.normal(700 - 20 * is_minority, 50).round(),
    })  # fmt: skip
    table = add_ratios(table)
    logits = table.eval("1.6 - 4 * (ltv - 0.8) - 5 * (dti - 0.33) + (history - 700) / 60")
    return table.assign(repaid=(rng.random(row_count) < expit(logits)).astype(int))


def fit_boosted_model(table, tree_count=30, **parameters):
    """Return a LightGBM classifier of `repaid` on `INPUTS`."""
    from lightgbm import LGBMClassifier

    model = LGBMClassifier(n_estimators=tree_count, verbose=-1, n_jobs=1, **parameters)
    return model.fit(table[INPUTS], table["repaid"])


def make_lending_scenario(table, **population):
    """Return a short traced scenario on `table`, with `RULES` and few enough moves to be exact."""
    steps = {"loan": 8000, "income": 4000, "debt": 2000}
    mutable = {name: {"step": step, "most": 4 * step} for name, step in steps.items()}
    return {
        "seed": 0,
        "rounds": 3,
        "replicates": 1,
        "trace": {"features": True},
        "population": ROLES | {"data": table, "derived": FORMULAS, "mutable": mutable} | population,
        "decision_maker": {"decline_if": RULES},
    }
