"""Strategic training, which anticipates how applicants will respond (PFA Eqs. 3 and 4).

At each threshold of a grid, the training rows simulate a round in which they know that threshold.
Groups do not affect one another, so the counts after the responses are each group's operating
points, among which the usual optimizer selects.
"""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from fairveil.agents.actions.unconstrained.action_space import UnconstrainedActionSpace
from fairveil.agents.actions.unconstrained.splines import (
    MAX_ABS_SCORE,
    SEGMENT_END,
    SEGMENT_START,
    build_spline_table,
)
from fairveil.agents.engine.cpu import CpuBackend
from fairveil.agents.parameters import RoundParameters
from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.metrics.confusion import Counts, build_counts, split_cells
from fairveil.mechanisms.scorers.base import FittedScorer, Scorer
from fairveil.mechanisms.scorers.linear import LinearScorer
from fairveil.mechanisms.thresholds.constraints import Constraint
from fairveil.mechanisms.thresholds.operating_points import OperatingPoints
from fairveil.mechanisms.thresholds.optimizer import (
    ThresholdOptimizer,
    ThresholdSolution,
    scale_costs,
)
from fairveil.mechanisms.typing import Floats, Indexes
from fairveil.simulation.applicants import Applicants
from fairveil.simulation.cohort_index import CohortIndex
from fairveil.simulation.populations.base import Sample
from fairveil.simulation.populations.tabular import TableCohort, draw_copy_counts
from fairveil.simulation.random_streams import RandomStream
from fairveil.simulation.training.postprocessing import ThresholdFitter, ThresholdTrainer
from fairveil.simulation.training.rule_set import RuleSet
from fairveil.simulation.training.score_model import ScoreModel

QUANTILE_COUNT = 32
FINE_RESOLUTION, COARSE_RESOLUTION = 24, 4  # grid points between consecutive quantiles
REFINEMENT_COUNT, POINTS_PER_REFINEMENT = 3, 24
JOINT_SCALES, SINGLE_SCALES = (0, 0.25, 0.5, 0.75, 1.5), (0, 0.5, 1.5)
# The statistics that a trial keeps: those of the confusion counts, and then the accepted exposures.
COUNT_STATISTICS = ("qualified_sum", "accepted_sum", "qualified_accepted_sum")
TRIAL_STATISTICS = (*COUNT_STATISTICS, "good_exposure_sum", "bad_exposure_sum")
TRAINING_STREAM = 1  # makes the training rows' draws independent of the agents'


def train_strategic_rules(naive: RuleSet, sample: Sample, replicate: int) -> RuleSet:
    """Return `naive` refitted to anticipate responses: its weights too, under `fit_weights`."""
    context, naive_model = naive.context, naive.score_model
    cohort, settings = (
        _get_training_cohort(naive_model, sample, replicate),
        context.scenario.decision_maker,
    )

    def build_rules(scorer: Scorer, resolution: int) -> RuleSet:
        fitted = FittedScorer(scorer, naive_model.out_of_fold_scores)
        model = ScoreModel.from_sample(context, sample, fitted, naive_model.is_blind)
        naive_fitter = ThresholdFitter.from_sample(context, sample, fitted, naive.acceptance)
        fitter = StrategicThresholdFitter(model, naive_fitter, cohort, replicate, resolution)
        return replace(naive, score_model=model, trainer=ThresholdTrainer(fitter))

    rules, scorer = build_rules(naive_model.scorer, FINE_RESOLUTION), naive_model.scorer
    mechanism = settings.true_mechanism
    if not (settings.fit_weights and mechanism.constraint and isinstance(scorer, LinearScorer)):
        return rules
    if not (
        mutable := [
            name for name in context.action_builder.numeric_features if scorer.weights.get(name)
        ]
    ):
        return rules

    def compute_loss(rule_set: RuleSet) -> tuple[float, float]:
        """Return the tolerance that the true mechanism needs, and then the cost of its errors."""
        solution = rule_set.get_rule(mechanism.name).solution or ThresholdTrainer(
            rule_set.trainer.fitter
        ).fit_thresholds(rule_set, mechanism)
        fitter = rule_set.trainer.fitter
        assert isinstance(fitter, StrategicThresholdFitter)
        return solution.tolerance, fitter.compute_error_cost(solution)

    # A local search: the mutable features' weights are scaled together, and then one by one.
    best = build_rules(scorer, COARSE_RESOLUTION)
    for names, scales in [(mutable, JOINT_SCALES), *(([name], SINGLE_SCALES) for name in mutable)]:
        start = best.score_model.scorer
        assert isinstance(start, LinearScorer)
        for scale in scales:
            weights = dict(start.weights) | {name: scale * start.weights[name] for name in names}
            with suppress(InputError):  # these weights leave no useful rule
                trial = build_rules(replace(start, weights=weights), COARSE_RESOLUTION)
                best = min(best, trial, key=compute_loss)
    return min(rules, build_rules(best.score_model.scorer, FINE_RESOLUTION), key=compute_loss)


def create_training_applicants(
    model: ScoreModel, sample: Sample, replicate: int, parameters: RoundParameters
) -> Applicants:
    """Return the training rows of `sample` as applicants, with any out-of-fold scores."""
    cohort = _get_training_cohort(model, sample, replicate)
    return _create_applicants(model, cohort, replicate, parameters)


def _get_training_cohort(model: ScoreModel, sample: Sample, replicate: int) -> TableCohort:
    """Return the cached cohort of the training rows, with copies in proportion to their weights."""
    rows = sample.training
    rng = RandomStream.RESAMPLE.create_generator(
        model.context.scenario.seed, replicate, TRAINING_STREAM
    )
    return sample.cache.get_or_compute(
        ("training cohort", model.scorer),
        lambda: TableCohort(rows, model.scorer, draw_copy_counts(rows, None, rng)),
    )


def _create_applicants(
    model: ScoreModel, cohort: TableCohort, replicate: int, parameters: RoundParameters
) -> Applicants:
    """Return `cohort` as applicants on the CPU, with any out-of-fold scores of `model`."""
    index = CohortIndex(model.context, cohort, (replicate, TRAINING_STREAM))
    applicants = Applicants(CpuBackend(), index, model, parameters)
    if model.out_of_fold_scores is not None:
        rows = cohort.find_rows(index.get_cohort_indices(np.arange(applicants.size)))
        applicants.replace_scores(model.out_of_fold_scores[cohort.order[rows]])
    return applicants


class StrategicThresholdFitter:
    """A fitter that uses the confusion counts after the training rows have responded."""

    def __init__(
        self,
        model: ScoreModel,
        naive_fitter: ThresholdFitter,
        cohort: TableCohort,
        replicate: int,
        resolution: int,
    ) -> None:
        self._model, self._naive_fitter, self._cohort = model, naive_fitter, cohort
        self._settings = model.context.scenario.decision_maker
        self._replicate, self._resolution = replicate, resolution
        self._is_unconstrained = isinstance(model.action_space, UnconstrainedActionSpace)

    def __call__(self, constraint: Constraint, tolerance: float) -> ThresholdSolution:
        """Return the best thresholds on the grid, after refining it around them a few times."""
        model, (thresholds, sums) = self._model, self._grid
        max_gain = (
            model.cost_coefficients.max_gain
            if self._is_unconstrained
            else self._applicants.action_model.estimate_max_gains()[0]
        )
        # With equal costs and pure gaming, the optimum is the naive thresholds plus that gain.
        added = (self._naive_fitter(constraint, tolerance).thresholds + model.sd * max_gain)[None]
        for _ in range(1 + REFINEMENT_COUNT):
            thresholds = np.vstack([thresholds, added])
            sums = np.concatenate([sums, self._simulate_trials(added)])
            solution = self._build_optimizer(thresholds, sums).find_nontrivial_optimum(
                constraint, tolerance
            )
            added = np.transpose(
                list(map(_refine_grid, thresholds.T, solution.thresholds, strict=True))
            )
        return solution

    def compute_error_cost(self, solution: ThresholdSolution) -> float:
        """Return the cost of the errors of `solution`, or with economics its negated profit."""
        tables = solution.counts
        if self._settings.economics:
            tables = self._build_cost_tables(self._simulate_trials(solution.thresholds[None]))[0]
        cells = split_cells(tables.sum(axis=0))
        return float(self._settings.costs.compute_total(cells["fp"], cells["fn"]))

    @cached_property
    def _grid(self) -> tuple[Floats, Floats]:
        """Common thresholds as trial × group, densest where the scores are, and their sums."""
        sd, scores = self._model.sd, self._naive_fitter.scores
        margin = 4 * self._settings.noise * sd
        typical_gain, max_gain = (
            sd * min(gain, 100) for gain in self._applicants.action_model.estimate_max_gains()
        )
        values = np.concatenate(
            [scores - margin, scores + typical_gain, scores + max_gain + margin]
        )
        knots = np.quantile(values, np.linspace(0, 1, QUANTILE_COUNT + 1))
        ranks = (np.arange(QUANTILE_COUNT * self._resolution) + 0.5) / self._resolution
        levels = np.unique([-np.inf, *np.interp(ranks, np.arange(len(knots)), knots), np.inf])
        thresholds = np.repeat(levels[:, None], len(self._model.context.groups), axis=1)
        return thresholds, self._simulate_trials(thresholds)

    @cached_property
    def _applicants(self) -> Applicants:
        """The training rows as applicants, whose rounds count probabilities and change nothing."""
        zeros = np.zeros(len(self._model.context.groups))
        parameters = self._model.build_parameters(zeros[None], zeros, expected_counts=True)
        parameters = replace(parameters, carryover=0)
        applicants = _create_applicants(self._model, self._cohort, self._replicate, parameters)
        applicants.action_model.require_all_gains()
        return applicants

    @cached_property
    def _splines_at_zero(self) -> NDArray[np.float32]:
        """The acceptance splines for a threshold of 0, which any other threshold only shifts."""
        parameters, scheduler = self._applicants.terms, self._applicants.scheduler
        coefficients = parameters.cost_coefficients.scale_by(scheduler.get_cost_range()[0])
        return build_spline_table(
            np.zeros((1, len(parameters.true))), parameters.noise, coefficients
        )

    def _simulate_trials(self, trials: Floats) -> Floats:
        """Return the expected `TRIAL_STATISTICS` under `trials`, as trial × statistic × group."""
        applicants, splines, sums = self._applicants, None, []
        standardised = self._model.standardise_scores(trials).clip(
            -2 * MAX_ABS_SCORE, 2 * MAX_ABS_SCORE
        )
        for thresholds in standardised.astype("f4"):
            if self._is_unconstrained:
                splines = self._splines_at_zero.copy()
                splines[..., [SEGMENT_START, SEGMENT_END]] += thresholds[:, None, None]
            applicants.runner.set_parameters(
                replace(
                    applicants.terms, believed=thresholds[None], true=thresholds, splines=splines
                )
            )
            statistics = applicants.run_round((0, 0))
            sums.append([statistics[name] for name in TRIAL_STATISTICS])
        return np.round(sums, 6)

    def _build_counts(self, sums: Floats) -> Counts:
        """Return the confusion counts of `sums`, as trial × group × qualified × accepted."""
        totals = sums.swapaxes(0, 1)[: len(COUNT_STATISTICS)]
        return build_counts(self._applicants.group_sizes, *totals).clip(0)

    def _build_cost_tables(self, sums: Floats) -> Counts:
        """Return tables like those of `_build_counts`, whose error cost is the negated profit.

        Responses change who is qualified, so false negatives would not measure forgone profit. An
        exposure counts in units of the training rows' mean.
        """
        rows, (_, accepted, good, *exposures) = self._naive_fitter.rows, sums.swapaxes(0, 1)
        bad = accepted - good
        if rows.exposures is not None:
            good, bad = np.divide(exposures, np.average(rows.exposures, weights=rows.weights) or 1)
        return build_counts(np.zeros(1), np.zeros(1), good + bad, good)

    def _build_optimizer(self, trials: Floats, sums: Floats) -> ThresholdOptimizer:
        """Return an optimizer over the operating points that `trials` and their `sums` give."""
        counts = self._build_counts(sums)
        cost_tables = self._build_cost_tables(sums) if self._settings.economics else counts
        error_costs = scale_costs(self._settings.costs, counts[0].sum())

        def build_points(indices: Indexes, groups: slice) -> OperatingPoints:
            """Return the pooled operating points of `groups`, at the trials with `indices`."""
            levels = trials[indices, groups.start]
            cells, cost_cells = (
                split_cells(tables[indices, groups].sum(axis=1)) for tables in (counts, cost_tables)
            )
            return OperatingPoints(levels, levels, cells, error_costs, cost_cells)

        by_group = [
            build_points(np.unique(thresholds, return_index=True)[1][::-1], slice(group, group + 1))
            for group, thresholds in enumerate(trials.T)
        ]
        common_indices = np.flatnonzero((trials == trials[:, :1]).all(axis=1))
        # The first trial accepts every application that is not declined after the responses.
        eligible_share = counts[0, ..., 1].sum() / counts[0].sum()
        return replace(
            self._naive_fitter.optimizer,
            groups=by_group,
            build_pooled_points=partial(build_points, common_indices, slice(0, None)),
            acceptance=self._naive_fitter.acceptance,
            eligible_share=eligible_share if self._model.context.decline_rules else 1.0,
        )


def _refine_grid(thresholds: Floats, selected: float) -> Floats:
    """Return new points between the second neighbours of `selected` among `thresholds`."""
    levels = np.unique(thresholds[np.isfinite(thresholds)])
    index = int(levels.searchsorted(selected))
    low, high = levels[np.clip([index - 2, index + 2], 0, len(levels) - 1)]
    return np.linspace(low, high, POINTS_PER_REFINEMENT + 2)[1:-1]
