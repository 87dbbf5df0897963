"""Synthetic agents, tables and scenarios for tests."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from fairveil.agents.actions.cost_coefficients import CostCoefficients
from fairveil.agents.actions.unconstrained.kernel import UnconstrainedKernel
from fairveil.agents.engine.cpu import CpuBackend
from fairveil.agents.network import Network
from fairveil.agents.parameters import RoundParameters
from fairveil.agents.round import RoundRunner
from fairveil.agents.scheduler import StageScheduler

ROOT = Path(__file__).parents[1]
DATA = Path(__file__).with_name("data")
SHARED_DATA = ROOT.parent / "shared" / "data"
SOURCE_PATHS = {  # by module name
    ".".join(["fairveil", *path.relative_to(ROOT).with_suffix("").parts[package == "app" :]]): path
    for package in ("mechanisms", "agents", "scenarios", "simulation", "app")
    for path in sorted((ROOT / package).rglob("*.py"))
}
THRESHOLDS = np.array([(0.0, 0.0), (0.2, -0.52), (0.08, -0.11), (-0.02, 0.15)])
LOAN_ROLES = {
    "label": "repaid",
    "favourable": "yes",
    "group": "sex",
    "mutable": ["income", "savings"],
}


def make_round_runner(scores, beliefs, believed, *, sizes=None, qualification=0, backend=None,
                    noise=0.1, shape="quadratic", weight=8.0, true=0, **parameters):  # fmt: skip
    """Return a `RoundRunner` with unconstrained actions and, until it is set, an empty network.

    `beliefs` is agent × candidate, `believed` is candidate × group, and `true` is a candidate's
    index. `parameters` are further fields of `RoundParameters`.
    """
    sizes = np.array(sizes or [len(scores)])
    coefficients = CostCoefficients.from_kappa(shape, np.broadcast_to(weight, len(sizes)), 1.0)
    backend = backend or CpuBackend()
    scheduler = StageScheduler(
        backend, sizes, RoundParameters(believed, believed[true], coefficients, noise, **parameters)
    )
    for name, values in (
        ("score", scores),
        ("qualification", qualification),
        ("beliefs", np.transpose(np.atleast_2d(beliefs))),
    ):
        scheduler.get_writable(name)[:] = backend.xp.asarray(np.ascontiguousarray(values, "f4"))
    build_network = partial(Network, np.zeros(sizes.sum() + 1, "i8"), np.empty(0, "u4"))
    return RoundRunner(UnconstrainedKernel(scheduler), build_network)


def make_loans(rows=600, seed=0):
    """Return a table of loans with the columns of `LOAN_ROLES`, an age and a region."""
    rng = np.random.default_rng(seed)
    female = rng.random(rows) < 0.4
    income = rng.normal(50_000 - 6_000 * female, 12_000).round(2)
    savings = (0.1 * income + rng.normal(0, 2_000, rows)).round(1)
    age = rng.integers(20, 70, rows)
    logit = (income - 47_000) / 9_000 + (savings - 4_700) / 3_000 + (age - 45) / 30
    return pd.DataFrame({
        "income": income,
        "savings": savings,
        "age": age,
        "region": rng.choice(["north", "south", "Île"], rows),
        "sex": np.where(female, "female", "male"),
        "repaid": np.where(logit + rng.logistic(size=rows) > 0, "yes", "no"),
    })  # fmt: skip


def make_loan_scenario(frame=None, **population):
    """Return a short scenario on `frame`, or on `make_loans()`."""
    data = {"data": make_loans() if frame is None else frame}
    return {"seed": 0, "rounds": 3, "replicates": 2, "population": data | LOAN_ROLES | population}


def make_unconstrained_scenario(frame=None, **population):
    """Return `make_loan_scenario` with unconstrained actions."""
    return make_loan_scenario(frame, **population) | {"agents": {"moves": "free"}}


def make_applications(rows=3000, seed=0):
    """Return a table like `make_loans`, in integers, with a skewed column and a wider group gap."""
    rng = np.random.default_rng(seed)
    sex = rng.choice(["female", "male"], rows)
    income = rng.normal(46_000 + 8_000 * (sex == "male"), 12_000).astype(int)
    savings = rng.gamma(2, 1500, rows).astype(int)
    logit = (income - 50_000) / 8_000 + (savings - 3_000) / 3_000
    repaid = np.where(logit + rng.logistic(size=rows) > 0, "yes", "no")
    age = rng.integers(20, 70, rows)
    return pd.DataFrame(
        {"sex": sex, "income": income, "savings": savings, "age": age, "repaid": repaid}
    )


def make_branch_applications(count, rows=3600):
    """Return `make_applications` with `count` branches. The smallest has the lowest incomes."""
    frame, shares = make_applications(rows), np.linspace(1, 2, count)
    branch = np.random.default_rng(1).choice(count, rows, p=shares / shares.sum())
    repaid = frame["repaid"].mask((branch == 0) & (frame.index % 2 == 0), "no")
    income = frame["income"] - 9000 * (branch == 0)
    return frame.assign(branch=[f"Branch {n:02}" for n in branch], income=income, repaid=repaid)


def extract_text(blocks):
    """Return the paragraphs and notes among a report's `blocks` as one string."""
    return " ".join(
        line
        for block in blocks
        for line in ([block.text] if hasattr(block, "strong") else getattr(block, "lines", ()))
    )
