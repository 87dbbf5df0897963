"""The search for a row's frontier on boosted trees, compared with treecf's for one threshold."""

import time

import lightgbm
import numpy as np
import pandas as pd
import treecf

from fairveil.agents.actions.action_set import ActionSet
from fairveil.agents.actions.constrained.frontier import SearchBounds
from fairveil.agents.actions.cost_function import CostFunction
from fairveil.agents.recourse.trees.solver import TreeRecourseSolver
from fairveil.scenarios.datasets import DATASETS
from fairveil.scenarios.models.adapters import create_adapter
from fairveil.scenarios.models.extraction import extract_scorer, wrap_model
from fairveil.scenarios.models.input_adapter import InputAdapter

MUTABLE = {
    "adult": ["hours_per_week", "capital_gain", "capital_loss"],
    "credit": [
        "bill_1",
        "payment_1",
        "credit_limit",
        "bill_2",
        "payment_2",
        "bill_3",
        "payment_3",
        "bill_4",
    ],
}
TRAINING_ROWS = 20_000
COST_WEIGHT = 2.0  # limits an action to half a standard deviation, summed over its features
SEARCH_BOUNDS = SearchBounds(0.0, COST_WEIGHT, COST_WEIGHT)


class RecourseProblem:
    """100 LightGBM trees on a data set, with an L1 cost on integers within the observed range."""

    def __init__(self, name: str, feature_count: int) -> None:
        dataset, mutable = DATASETS[name], MUTABLE[name][:feature_count]
        table = dataset.read()
        labels = table.pop(dataset.defaults["label"]) == dataset.defaults["favourable"]
        table = table.apply(lambda c: c if c.dtype.kind in "if" else c.factorize()[0]).astype("f8")
        model = lightgbm.LGBMClassifier(verbose=-1, n_jobs=1)
        model.fit(table[:TRAINING_ROWS], labels[:TRAINING_ROWS])
        adapters = create_adapter(model), InputAdapter.from_features(table, keeps_categorical=False)
        self.scorer = extract_scorer(*adapters, table, wrap_model(*adapters).score(table))
        self.rows, stds = table[TRAINING_ROWS:], table.std(ddof=0)
        self.rejected = self.rows[self.scorer.score(self.rows) < 0][:1000]

        low, high = table[mutable].min(), table[mutable].max()
        max_changes, steps = np.full(feature_count, np.inf), np.ones(feature_count)
        action_set = ActionSet(
            mutable, low.to_numpy(), high.to_numpy(), max_changes, max_changes, steps, {}
        )
        covariance = np.diag(stds[mutable] ** 2)
        cost_function = CostFunction.from_covariance("lp", 1, covariance, steps, [])
        self.solver = TreeRecourseSolver(self.scorer, 1.0, action_set, cost_function)
        self.solver.build_frontiers(self.rejected[:1], SEARCH_BOUNDS)  # compile before timing

        rules = [treecf.Freeze(column) for column in table if column not in mutable]
        rules += [treecf.Range(column, low[column], high[column]) for column in mutable]
        value_types = dict.fromkeys(mutable, "integer")
        self.explainer = treecf.Explainer(model, None, rules, None, stds.to_numpy(), value_types)

    def solve_with_fairveil(
        self, rows: pd.DataFrame, search_budget: int = 1
    ) -> tuple[np.ndarray, float]:
        """Return each row's cost of reaching the threshold, and the CPU seconds per frontier."""
        start = time.process_time()
        frontiers = self.solver.build_frontiers(rows, SEARCH_BOUNDS, search_budget)
        seconds = (time.process_time() - start) / len(rows)
        return frontiers.lookup_costs(-self.scorer.score(rows)), seconds

    def solve_with_treecf(self, rows: pd.DataFrame, backend: str) -> tuple[np.ndarray, float]:
        """Return each row's cost of reaching the threshold, and the CPU seconds per row."""
        start, target = time.process_time(), treecf.Target.raw(op=">=", value=0)
        results = [
            self.explainer.explain(row, target, backend, 3, seed=0) for row in rows.to_numpy()
        ]
        seconds = (time.process_time() - start) / len(rows)
        return np.array([getattr(result, "distance", np.inf) for result in results]), seconds


def compare_with_exact_search(name: str, feature_count: int) -> None:
    """Print both solvers' time per row on the data set `name`, and their largest cost ratio."""
    problem = RecourseProblem(name, feature_count)
    costs, seconds = problem.solve_with_fairveil(problem.rejected)
    sample = np.flatnonzero(np.isfinite(costs))[:100]
    treecf_costs, treecf_seconds = problem.solve_with_treecf(problem.rejected.iloc[sample], "exact")
    print(
        f"  {name}, {feature_count} features: fairveil {seconds * 1e3:.3f} ms, "
        f"treecf {treecf_seconds * 1e3:.1f} ms, {treecf_seconds / seconds:,.0f}x; "
        f"fairveil's cost over treecf's is at most {(costs[sample] / treecf_costs).max():.6f}"
    )


def compare_with_genetic_search() -> None:
    """Print each solver's utility loss with 8 features, where fairveil's search is inexact."""
    problem = RecourseProblem("credit", 8)
    start = time.perf_counter()
    frontiers = problem.solver.build_frontiers(problem.rows, SEARCH_BOUNDS)
    seconds = time.perf_counter() - start
    print(
        f"  credit, 8 features: {len(problem.rows):,} rows in {seconds:.0f} s, "
        f"{frontiers.is_exact.mean():.0%} of them exact"
    )
    rows = problem.rejected[:200]
    costs = [
        problem.solve_with_fairveil(rows)[0],
        problem.solve_with_treecf(rows, "genetic")[0],
        problem.solve_with_fairveil(rows, search_budget=24)[0],
    ]
    utilities = (1 - COST_WEIGHT * np.array(costs)).clip(0)
    loss, treecf_loss, _ = (utilities.max(axis=0) - utilities).mean(axis=1)
    print(f"  mean loss from the best: fairveil {loss:.5f}, treecf's genetic {treecf_loss:.5f}")


def run_benchmark() -> None:
    """Compare the solvers on Adult, and on the credit data set if it is available."""
    print("\nFrontiers on 100 trees, in CPU time per rejected row")
    compare_with_exact_search("adult", 3)
    if not DATASETS["credit"].remote.find_local_file():
        print("  The other cases need the credit data set, in the directory FAIRVEIL_DATA.")
        return
    compare_with_exact_search("credit", 2)
    compare_with_exact_search("credit", 4)
    compare_with_genetic_search()
