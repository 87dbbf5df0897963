"""The data sets that a scenario can name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fairveil.scenarios import generated_mortgages
from fairveil.scenarios.download import RemoteDataset

if TYPE_CHECKING:
    import pandas as pd

DATA_DIRECTORY = Path(__file__).with_name("data")

GERMAN_COLUMNS = (
    "checking_account", "duration", "credit_history", "purpose", "credit_amount", "savings",
    "employed_since", "instalment_rate", "personal_status", "other_debtors", "resident_since",
    "property", "age", "other_instalments", "housing", "existing_credits", "job", "dependants",
    "telephone", "foreign_worker", "credit",
)  # fmt: skip
ADULT_COLUMNS = (
    "age", "workclass", "fnlwgt", "education", "education_num", "marital_status", "occupation",
    "relationship", "race", "sex", "capital_gain", "capital_loss", "hours_per_week",
    "native_country", "income",
)  # fmt: skip
CREDIT_COLUMNS = (
    "credit_limit", "sex", "education", "marriage", "age",
    *(f"{kind}_{month}" for kind in ("arrears", "bill", "payment") for month in range(1, 7)),
    "default",
)  # fmt: skip
DIABETES_COLUMNS = (
    "Diabetes_binary", "HighBP", "HighChol", "CholCheck", "BMI", "Smoker", "Stroke",
    "HeartDiseaseorAttack", "PhysActivity", "Fruits", "Veggies", "HvyAlcoholConsump",
    "AnyHealthcare", "NoDocbcCost", "GenHlth", "MentHlth", "PhysHlth", "DiffWalk", "Sex", "Age",
    "Education", "Income",
)  # fmt: skip
PAYSIM_COLUMNS = ("type", "amount", "oldbalanceOrg", "oldbalanceDest", "isFraud")
PAYSIM_ROW_COUNT = 20_000

UCI_URL = "https://archive.ics.uci.edu/static/public"
CREDIT = RemoteDataset(
    "credit",
    ("*credit*card*clients*.csv*",),
    f"{UCI_URL}/350/data.csv",
    "18c1b5d176bde557f9b1444d35f157d7d28d2c3b3ff11c65400a9221963e6ad8",
)
DIABETES = RemoteDataset(
    "diabetes",
    ("diabetes_binary_health*.csv*",),
    f"{UCI_URL}/891/data.csv",
    "6ffef8439962e4015a2141e0c336c89b1c4a2fcd1344c24a3d3c87170269fac1",
)
PAYSIM = RemoteDataset("paysim", ("paysim*.csv*", "ps_2017*log.csv*"))


@dataclass(frozen=True)
class Dataset:
    """A named data set, with `defaults` for the `population` keys that a scenario leaves out."""

    description: str
    read: Callable[[], pd.DataFrame]
    defaults: Mapping[str, Any]
    audit_sensitive_columns: tuple[str, ...] = ()
    remote: RemoteDataset | None = None  # None for a bundled data set
    # By feature: limits that apply in addition to the observed range.
    feature_limits: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)


def _read_bundled_csv(name: str, **options: Any) -> pd.DataFrame:
    """Read the file `name` in the package's data directory."""
    import pandas as pd  # imported late, so that validating a scenario stays fast

    return pd.read_csv(DATA_DIRECTORY / name, **options)


def _load_german() -> pd.DataFrame:
    """Return German Credit, with `sex` derived from `personal_status`."""
    table = _read_bundled_csv("german.data.xz", sep=" ", names=GERMAN_COLUMNS)
    table["sex"] = (table["personal_status"] == "A92").map({True: "female", False: "male"})
    table["credit"] = table["credit"].map({1: "good", 2: "bad"})
    return table


def _load_adult() -> pd.DataFrame:
    """Return the training and the test file of Adult as one table."""
    import pandas as pd

    options = {"names": ADULT_COLUMNS, "skipinitialspace": True, "comment": "|"}
    parts = [_read_bundled_csv(name, **options) for name in ("adult.data.xz", "adult.test.xz")]
    table = pd.concat(parts, ignore_index=True)
    table["income"] = table["income"].str.removesuffix(".")
    table["sex"] = table["sex"].str.lower()
    return table.drop(columns="fnlwgt")  # a sampling weight, not a feature


def _load_credit() -> pd.DataFrame:
    """Return Credit Default, with its codes as categories."""
    table = CREDIT.read_integer_columns(CREDIT_COLUMNS)
    table["sex"] = table["sex"].map({1: "male", 2: "female"})
    table["default"] = table["default"].map({0: "no", 1: "yes"})
    return table.astype({"education": "category", "marriage": "category"})


def _load_diabetes() -> pd.DataFrame:
    """Return every diabetes case, and as many other rows."""
    table = DIABETES.read_integer_columns(DIABETES_COLUMNS)
    is_positive = table.pop("Diabetes_binary") == 1
    table["sex"] = table.pop("Sex").map({0: "female", 1: "male"})
    table["diabetes"] = is_positive.map({False: "no", True: "yes"})
    return _downsample_negatives(table, is_positive, 2 * int(is_positive.sum()))


def _load_paysim() -> pd.DataFrame:
    """Return every fraud in PaySim, and enough other payments to make `PAYSIM_ROW_COUNT` rows."""
    table = PAYSIM.read_columns(PAYSIM_COLUMNS)
    is_fraud = table.pop("isFraud") == 1
    # Amounts span seven orders of magnitude, so a few would dominate the variance of the score.
    table["log_amount"] = np.log10(1 + table.pop("amount"))
    table["log_balance"] = np.log10(1 + table.pop("oldbalanceOrg"))
    table["recipient"] = (table.pop("oldbalanceDest") > 0).map({False: "empty", True: "funded"})
    table["fraud"] = is_fraud.map({False: "no", True: "yes"})
    return _downsample_negatives(table, is_fraud, PAYSIM_ROW_COUNT)


def _downsample_negatives(
    table: pd.DataFrame, is_positive: pd.Series, row_count: int
) -> pd.DataFrame:
    """Return up to `row_count` rows: all that are positive, and evenly spaced others (no RNG)."""
    negatives = np.flatnonzero(~is_positive)
    negative_count = min(len(negatives), row_count - int(is_positive.sum()))
    return table.iloc[
        np.union1d(
            np.flatnonzero(is_positive),
            negatives[np.arange(negative_count) * len(negatives) // negative_count],
        )
    ]


DATASETS = {
    "german": Dataset(
        "German Credit (Hofmann 1994, CC BY 4.0): 1,000 loans. Sex is read from a column that "
        "mixes it with marital status, by the usual convention; Grömping (2019) shows that the "
        "published code table is wrong.",
        _load_german,
        # An applicant chooses the sum and the term. The other numbers are age or coded bands.
        {
            "label": "credit",
            "favourable": "good",
            "group": "sex",
            "mutable": ["duration", "credit_amount"],
        },
        audit_sensitive_columns=("age",),  # as in the Rawls paper
        # The loan still has to serve its purpose, and be repaid in about the same time.
        feature_limits={"duration": {"most": 12}, "credit_amount": {"most": 2000}},
    ),
    "adult": Dataset(
        "Adult (Becker and Kohavi 1996, CC BY 4.0): 48,842 census records, labelled by income.",
        _load_adult,
        # People choose their hours and when to realise gains and losses. `education_num` only
        # codes `education`, which cannot move.
        {
            "label": "income",
            "favourable": ">50K",
            "group": "sex",
            "mutable": ["hours_per_week", "capital_gain", "capital_loss"],
        },
        # Nobody takes on more than a 60-hour week for this, or changes theirs by over a day's work.
        feature_limits={"hours_per_week": {"max": 60, "most": 8}},
    ),
    "credit": Dataset(
        "Credit Default (Yeh and Lien 2009, CC BY 4.0): 30,000 card holders. "
        "Downloaded on first use.",
        _load_credit,
        # Only the latest month is still open. Arrears are past, and the lender sets the limit.
        {
            "label": "default",
            "favourable": "no",
            "group": "sex",
            "mutable": ["bill_1", "payment_1"],
        },
        remote=CREDIT,
        # A holder can spend less, down to nothing, and can pay more. A payment cannot be undone.
        feature_limits={
            "bill_1": {"min": 0, "direction": "down"},
            "payment_1": {"direction": "up"},
        },
    ),
    "diabetes": Dataset(
        "Diabetes Health Indicators (Teboul, from CDC BRFSS 2015, CC0): all 35,346 cases and as "
        "many others, since on the full set the most accurate rule accepts nearly everyone. "
        "Downloaded on first use.",
        _load_diabetes,
        # The other numbers are coded. The days of poor health are self-reported.
        {
            "label": "diabetes",
            "favourable": "no",
            "group": "sex",
            "mutable": ["BMI", "MentHlth", "PhysHlth"],
            "gameable": ["MentHlth", "PhysHlth"],
        },
        remote=DIABETES,
        # Nobody slims into underweight, or loses over about a tenth of their weight at once.
        feature_limits={"BMI": {"min": 19, "most": 3}},
    ),
    "paysim": Dataset(
        "PaySim (Lopez-Rojas, Elmir and Axelsson 2016, CC BY-SA 4.0): every fraud and other "
        "payments, 20,000 in all. It has no people, so the groups are payments to empty and to "
        "funded accounts. It needs a Kaggle login, so it is read from the folder that "
        "FAIRVEIL_DATA names.",
        _load_paysim,
        # The payer chooses the sum. Balances after the payment follow from it, and are left out.
        {"label": "fraud", "favourable": "no", "group": "recipient", "mutable": ["log_amount"]},
        remote=PAYSIM,
        # A tenth of the amount, or ten times it, would be a different payment.
        feature_limits={"log_amount": {"most": 1}},
    ),
    "generated-mortgages": Dataset(
        "8,000 generated mortgage applications, with invented differences between groups. They "
        "describe no real lender or people.",
        generated_mortgages.generate_applications,
        {
            "label": "repaid",
            "favourable": "yes",
            "group": "race",
            "sensitive": ["sex", "age"],
            "derived": generated_mortgages.FORMULAS,
            "mutable": ["loan_amount", "monthly_debt", "income"],
        },
        audit_sensitive_columns=("sex", "age"),
        # An applicant can find a larger deposit, pay off a small debt, or document more income.
        feature_limits={
            "loan_amount": {"direction": "down", "most": 30_000},
            "monthly_debt": {"direction": "down", "most": 400},
            "income": {"direction": "up", "most": 5_000},
        },
    ),
}
