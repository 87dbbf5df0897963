"""The steps of an audit, from loading the table to building the record."""

from dataclasses import replace
from itertools import compress
from typing import Any, cast

import numpy as np
import pandas as pd
from scipy.special import expit

from fairveil.auditing import drivers, pareto_frontier
from fairveil.auditing.alternatives import AlternativeSearch
from fairveil.auditing.deployment import build_deployment
from fairveil.auditing.evaluation import FairnessEvaluation
from fairveil.auditing.fitting_variance import estimate_fitting_noise
from fairveil.auditing.group_predictability import GroupPredictabilityTest
from fairveil.auditing.mitigations import (
    MitigationFitter,
    MitigationMethod,
    compute_decisions,
    get_feature_roles,
    get_user_threshold,
)
from fairveil.auditing.record import (
    FORMAT_VERSION,
    AuditRecord,
    HeldOutBaseline,
    InferenceRecord,
    MethodRecord,
    MitigationRecord,
    Records,
)
from fairveil.auditing.settings import AuditSettings
from fairveil.auditing.user_model import load_audit_input
from fairveil.mechanisms.decision_policy import DecisionPolicy
from fairveil.mechanisms.errors import InputError, format_list
from fairveil.mechanisms.metrics.confusion import Metrics
from fairveil.mechanisms.notes import WarningNote, serialize_notes
from fairveil.mechanisms.scorers.base import Scorer
from fairveil.mechanisms.scorers.importance import measure_group_inference
from fairveil.mechanisms.scorers.linear import (
    DesignMatrixEncoder,
    LinearScorer,
    limit_to_one_thread,
    make_column_scorer,
)
from fairveil.mechanisms.thresholds.optimizer import (
    build_tolerance_error,
    explain_infeasible_tolerance,
)
from fairveil.mechanisms.thresholds.randomised import RandomisedThresholds
from fairveil.mechanisms.training.gradient_descent import minimise_with_momentum
from fairveil.mechanisms.training.logistic import LogisticLoss
from fairveil.mechanisms.training.split import assign_folds, sample_stratified
from fairveil.scenarios.groups import (
    create_comparison,
    describe_unknown_groups,
    find_unknown_groups,
)
from fairveil.scenarios.schema.decision_maker import LOGISTIC
from fairveil.scenarios.tables.table import Table
from fairveil.simulation.random_streams import RandomStream
from fairveil.simulation.results.io import get_versions, to_json_compatible
from fairveil.simulation.results.provenance import get_date

# Curves that need many refits use a sample of the training rows.
MAX_ROWS_FOR_CURVES = 10_000
MAX_RESAMPLED_COUNTS = 20_000_000


class Auditor:
    """One audit: it loads the table, fits and measures the methods, and builds the record."""

    def __init__(self, settings: AuditSettings) -> None:
        """Load the table, and validate the settings that depend on it or on the user's model."""
        self.settings = settings
        self._input = load_audit_input(settings)
        self.table = table = self._input.table
        self._learner = self._input.learner
        if settings.resamples * len(table.group_names) * 6 > MAX_RESAMPLED_COUNTS:
            raise InputError(
                "too many for this many groups.", key="population.resamples", hint="Lower it."
            )
        if self._learner != LOGISTIC:
            settings.require_defaults(
                ("residualise_above", "coarsen_above"), "it applies to a logistic regression only."
            )
        self.notes = list(table.notes)
        if (is_unknown := find_unknown_groups(settings, table.group_names)).any():
            self.notes.append(describe_unknown_groups(compress(table.group_names, is_unknown)))
        self._model_files: dict[str, str] = {}
        self.record: MitigationRecord = {}

    def run(self) -> dict[str, Any]:
        """Return the fields of the `AuditResults`, by name.

        A baseline that needs no fit is measured on all rows, and other methods on held-out rows.
        """
        table, record = self.table, self.record
        if self.settings.score_column and not self.settings.score_kind and table.scale.probability:
            self.notes.append("The scores lie between 0 and 1, so they are read as probabilities.")
        if self.settings.detects_only:
            baseline_method = self._build_user_baseline()
            evaluations = [self._evaluate_methods(table, {"baseline": baseline_method})]
            pair = self._select_group_pair(evaluations)
        else:
            with limit_to_one_thread():
                training, held_out, fitter, matched_methods = self._fit_mitigations()
                evaluations = [
                    self._evaluate_methods(
                        held_out, matched_methods, estimate_fitting_noise(fitter)
                    )
                ]
                baseline_method = fitter.methods["baseline"]
                # With the user's model or scores, `held_out` marks the rows it was not fitted on.
                is_recorded = table.decisions is not None and self.settings.learner is not None
                if fitter.needs_no_fit and (is_recorded or not self.settings.held_out):
                    evaluations.insert(
                        0, self._evaluate_methods(table, {"baseline": baseline_method})
                    )
                pair = self._select_group_pair(evaluations)
                self._record_diagnostics(fitter, training, held_out, pair)

        baseline, methods = evaluations[0], evaluations[-1]
        parts = {
            "metrics": [evaluation.compute_metrics(pair) for evaluation in evaluations],
            "groups": [evaluation.compute_group_metrics() for evaluation in evaluations],
        }
        if table.classes:
            parts["classes"] = [evaluation.compute_class_metrics() for evaluation in evaluations]
        tables = {name: _merge_tables(frames) for name, frames in parts.items()}
        # The methods are compared with the baseline on the held-out rows.
        if baseline is not methods:
            paired = {name: part[-1].query("method == 'baseline'") for name, part in parts.items()}
            record["held_out_baseline"] = cast(
                "HeldOutBaseline", {name: rows.to_dict("list") for name, rows in paired.items()}
            )
            metrics = tables["metrics"]
            is_cost = metrics.eval("method == 'baseline' and metric == 'error_cost'")
            metrics.loc[is_cost] = paired["metrics"].query("metric == 'error_cost'").to_numpy()
        if len(driver_table := self._tabulate_drivers(baseline, baseline_method, pair)):
            tables["drivers"] = driver_table
        notes = serialize_notes(self.notes)
        full_record: AuditRecord = {
            "format_version": FORMAT_VERSION,
            "settings": self.settings.model_dump(),
            "data_sha256": table.compute_fingerprint(),
            "versions": get_versions(),
            "date": get_date(),
            "models": {"scorer": model} if (model := self._input.model_record) else {},
            **record,
            "protected": table.group_names[pair[0]],
            "reference": table.group_names[pair[1]],
            "rows": {"all": len(table.labels), "measured": len(methods.rows.labels)},
            "measured": {
                "baseline": baseline.describe_sample(),
                "methods": methods.describe_sample(),
            },
            "tables": list(tables),
            "group_class": self._find_group_class(pair[1]),
            "has_log_odds": baseline_method.scale.probability,
            "calibration": baseline.calibration_curves,
            "bootstrap": methods.compute_histograms(),
            "notes": notes["notes"],
            "warnings": notes["warnings"],
        }
        return {
            **tables,
            "record": to_json_compatible(full_record),
            "_model_files": self._model_files,
        }

    def _build_user_baseline(self) -> MitigationMethod:
        """Return the user's recorded decisions, or else the user's threshold on the scores."""
        rows = self.table
        threshold = get_user_threshold(self.settings, rows)
        if threshold is None or rows.decisions is not None:
            return MitigationMethod(None, rows.scale, False)
        direction = "or above" if self.settings.higher_is == "better" else "or below"
        self.notes.append(
            WarningNote(
                f"A score of {self.settings.threshold:g} {direction} is accepted. No label "
                "confirms that direction, which higher_is sets."
            )
        )
        thresholds = np.full(len(rows.group_names), threshold)
        policy = DecisionPolicy(make_column_scorer(str(rows.score)), thresholds, rows.decline_rules)
        return MitigationMethod(policy, rows.scale, False)

    def _find_group_class(self, reference: int) -> str | None:
        """Return the name of the class that has the table's groups and this `reference`, if any."""
        return next(
            (
                entry.name
                for entry in self.table.classes
                if entry.reference == reference and np.array_equal(entry.groups, self.table.groups)
            ),
            None,
        )

    def _tabulate_drivers(
        self, evaluation: FairnessEvaluation, method: MitigationMethod, pair: tuple[int, int]
    ) -> pd.DataFrame:
        """Return the drivers of the baseline `method`, on the rows of its `evaluation`."""
        rows, policy = evaluation.rows, method.rule
        model = self._input.model and self._input.model.select_rows(rows.features.index)
        is_below_cut_off = None
        if policy:
            scores = policy.scorer.score(rows.features, rows.groups)
            is_below_cut_off = ~policy.decide(scores, rows.groups)
            if not rows.score:  # The baseline was fitted here.
                model = drivers.ExplainedModel(cast("Scorer", policy.scorer), rows.features, scores)
        elif model and (threshold := get_user_threshold(self.settings, rows)) is not None:
            is_below_cut_off = model.scores < threshold
        return drivers.tabulate_drivers(
            rows,
            drivers.list_pairs(rows, pair, self.settings.smallest_group),
            evaluation.decisions["baseline"],
            is_below_cut_off,
            model,
            self._create_rng(RandomStream.DRIVERS),
        )

    def _evaluate_methods(
        self, rows: Table, methods: dict[str, MitigationMethod], noise: Metrics | None = None
    ) -> FairnessEvaluation:
        """Evaluate `methods` on `rows`. `noise` is the result of `estimate_fitting_noise`."""
        predictions = self._predict_methods(methods, rows, 0)
        return FairnessEvaluation(
            rows, *predictions, self.settings, self._create_rng(RandomStream.BOOTSTRAP), noise
        )

    def _select_group_pair(self, evaluations: list[FairnessEvaluation]) -> tuple[int, int]:
        """Return the indexes of the protected and the reference group.

        By default they have the lowest and the highest base rate. If some labels are missing, the
        base rates are biased, so the baseline's selection rates are used.
        """
        table, baseline = self.table, evaluations[0]
        is_compared = baseline.compared & evaluations[-1].compared
        favourable_rates = (
            baseline.acceptance
            if table.labelled is not None
            else table.compute_group_means(table.labels)
        )
        comparison = create_comparison(
            self.settings, table.group_names, favourable_rates, is_compared
        )
        return comparison.protected, comparison.reference

    def _create_rng(self, stream: RandomStream, index: int = 0) -> np.random.Generator:
        """Return generator `index` of `stream`, for this audit's seed."""
        return stream.create_generator(self.settings.seed, index)

    def _predict_methods(
        self, methods: dict[str, MitigationMethod], rows: Table, lottery_index: int
    ) -> tuple[Any, Any]:
        """Return each method's decisions on `rows`, and its probabilities if it has any."""
        decisions, scores = compute_decisions(
            methods, rows, self._create_rng(RandomStream.LOTTERY, lottery_index)
        )
        is_logit = self.settings.score_kind == "logit"
        probabilities = {
            name: expit(method_scores)
            for name, method_scores in scores.items()
            if methods[name].scale.probability or is_logit
        }
        return decisions, probabilities

    def _create_fitter(
        self, training: Table, held_out: Table, scorer: LinearScorer | None = None
    ) -> MitigationFitter:
        """Return the fitter for one split. `scorer` replaces the fit of the baseline model."""
        tuning = held_out if self.settings.tune_on == "test" else training
        tuning.check_groups("train on")
        return MitigationFitter(
            self.settings, training, tuning, scorer, self._learner, self._input.requirements
        )

    def _fit_mitigations(
        self,
    ) -> tuple[Table, Table, MitigationFitter, dict[str, MitigationMethod]]:
        """Split the table, fit every method, and record the rules.

        Return the training rows, the held-out rows, the fitter, and the methods at one selection
        rate on the held-out rows.
        """
        settings, record = self.settings, self.record
        is_held_out = self.table.draw_held_out_mask(self._create_rng(RandomStream.SPLIT))
        training, held_out = (
            self.table.select_rows(~is_held_out),
            self.table.select_rows(is_held_out),
        )
        training.check_groups("train on")
        held_out.check_groups("hold out")
        uses_momentum = settings.solver == "momentum" and not training.score
        fitter = self._create_fitter(
            training,
            held_out,
            self._fit_with_momentum(training, held_out) if uses_momentum else None,
        )
        if (tolerance := fitter.constrained_solution.tolerance) > fitter.requested_tolerance:
            requested, selection_rate = (
                (settings.constraint, fitter.requested_tolerance),
                fitter.optimizer.acceptance,
            )
            if settings.tolerance is not None:
                raise build_tolerance_error(
                    "population.tolerance", *requested, tolerance, selection_rate
                )
            score_count = len(np.unique(fitter.tuning_scores))
            self.notes.append(
                f"The tolerance of the thresholds method was relaxed to {tolerance:g}: "
                f"{explain_infeasible_tolerance(*requested, selection_rate)}."
                + f" The score has only {score_count} values, so each step moves many people."
                * (score_count < 100)
                + " Another acceptance may come closer." * (selection_rate is not None)
                + " The randomised method meets it in fitting." * ("randomised" in fitter.methods)
            )

        record["tolerance"] = tolerance
        self._add_alternative(fitter, training, held_out)
        if self._input.model_uses_group:
            fitter.methods["baseline"] = replace(fitter.methods["baseline"], uses_group=True)
        matched_methods = fitter.match_selection_rates(held_out)
        self.notes += self._input.requirements.notes
        if (alternative := matched_methods.get("alternative")) and alternative.rule:
            self._model_files, entries, notes = build_deployment(
                fitter, alternative.rule, self.table
            )
            record["alternative"].update(entries)
            self.notes += notes
        record["methods"] = {
            name: self._describe_method(method) for name, method in matched_methods.items()
        }
        record["volume"] = {
            "share": fitter.optimizer.acceptance,
            "from": fitter.selection_rate_source,
        }
        return training, held_out, fitter, matched_methods

    def _draw_sample(self, training: Table) -> Table:
        """Return a stratified sample of at most `MAX_ROWS_FOR_CURVES` training rows."""
        rng = self._create_rng(RandomStream.TRAINING)
        selected = sample_stratified(training.groups, training.outcomes, MAX_ROWS_FOR_CURVES, rng)
        return training.select_rows(selected)

    def _add_alternative(self, fitter: MitigationFitter, training: Table, held_out: Table) -> None:
        """Add the least discriminatory model without the group to `fitter.methods`."""
        if isinstance(fair_fit := fitter.fair_fit, str):
            if fitter.non_sensitive:
                self.notes.append(f"fair_scorer and alternative are left out: {fair_fit}.")
            return
        if fair_fit.solution.tolerance > fitter.requested_tolerance:
            self.notes.append(
                f"fair_scorer does not meet the tolerance of {fitter.requested_tolerance:g}. On "
                "the training "
                f"rows, the nearest that it came was {fair_fit.solution.gap:.3f}."
            )
        search = AlternativeSearch(fitter, training, self._draw_sample(training), held_out)
        spec = search.select_best_spec()
        fitter.methods["alternative"] = search.build_method(spec)
        self.record.update(search.get_frontiers())
        self.record["alternative"] = {
            "scorer": fitter.builtin_learner,
            "left_out": list(spec.dropped_features),
            "tolerance": spec.tolerance,
        }

    def _record_diagnostics(
        self, fitter: MitigationFitter, training: Table, held_out: Table, pair: tuple[int, int]
    ) -> None:
        """Record the frontiers, the coefficients, the proxy analysis and the cross-validation."""
        record = self.record
        record["frontier"] = pareto_frontier.compute_tolerance_frontier(fitter, held_out)
        record["landscape"] = pareto_frontier.compute_landscape(fitter, pair)
        sample = self._draw_sample(training)
        if not training.score and self._learner == LOGISTIC:
            record["coefficients"] = _tabulate_coefficients(fitter)
        rules = {name: method.rule for name, method in fitter.methods.items() if method.rule}
        if "alternative" in rules:
            constrained_methods = ["fair_scorer"] + ["alternative"] * (
                record["alternative"]["tolerance"] is not None
            )
            blind_scorer = rules["blind"].scorer
            inferences = {
                name: measure_group_inference(
                    rules[name].scorer, blind_scorer, held_out.features, held_out.groups, pair
                )
                for name in constrained_methods
            }
            record["inference"] = cast("dict[str, InferenceRecord]", inferences)
        if fitter.non_sensitive:
            group_test = GroupPredictabilityTest(fitter, sample, held_out, pair)
            record["proxies"] = fitter.blinding.ranking.reset_index().to_dict("records")
            record["predictability"] = group_test.compute_predictability()
            record["sensitivity"] = group_test.compute_sensitivity()
        record["folds"] = self._cross_validate()
        self._add_method_notes(fitter)

    def _fit_with_momentum(self, training: Table, held_out: Table) -> LinearScorer:
        """Fit the baseline by gradient descent with momentum, and record its loss curves."""
        training = training.drop_unlabelled()
        inputs = get_feature_roles(self.settings, training).get_inputs(self.settings.use_sensitive)
        encoder = DesignMatrixEncoder(training.features[inputs], training.weights)
        losses = (
            LogisticLoss(encoder.build_matrix(rows.features), rows.labels, rows.weights)
            for rows in (training, held_out.drop_unlabelled())
        )
        descent = minimise_with_momentum(*losses)
        columns = "step", "training", "validation"
        self.record["loss"] = [dict(zip(columns, point, strict=True)) for point in descent.curve]
        if not descent.converged:
            self.notes.append("The momentum solver stopped before it converged.")
        return encoder.build_scorer(descent.theta[:-1], descent.theta[-1])

    def _cross_validate(self) -> Records:
        """Return each method's metrics and thresholds in each fold, or no rows if a fold fails."""
        table, fold_count, rows = self.table, self.settings.folds, []
        if not fold_count:
            return []
        folds = assign_folds(
            table.groups,
            table.outcomes,
            fold_count,
            self._create_rng(RandomStream.FOLDS),
            table.person_ids,
        )
        for fold in range(fold_count):
            training, held_out = table.select_rows(folds != fold), table.select_rows(folds == fold)
            try:
                methods = (fitter := self._create_fitter(training, held_out)).match_selection_rates(
                    held_out
                )
            except ValueError as error:
                self.notes.append(f"Cross-validation was left out. In one fold: {error}")
                return []
            for name, accepted in self._predict_methods(methods, held_out, 1 + fold)[0].items():
                metrics = pareto_frontier.measure_decisions(fitter, held_out, accepted)
                thresholds = self._describe_method(methods[name]).get("thresholds")
                rows.append({"fold": fold, "method": name, **metrics, "thresholds": thresholds})
        return rows

    def _describe_method(self, method: MitigationMethod) -> MethodRecord:
        """Return `method`'s rule in the user's score units, or in probabilities if fitted here."""
        names, to_user_scale = self.table.group_names, method.scale.to_user
        record: MethodRecord = {"uses_group": method.uses_group}
        if not method.rule:
            return record
        if isinstance(thresholds := method.rule.thresholds, RandomisedThresholds):
            record["steps"] = {
                name: [(to_user_scale(np.array(score)), increment) for score, increment in steps]
                for name, steps in zip(names, thresholds.steps, strict=True)
            }
        else:
            record["thresholds"] = dict(zip(names, to_user_scale(thresholds), strict=True))
        return record

    def _add_method_notes(self, fitter: MitigationFitter) -> None:
        """Note which methods use the group, and which features blinding removes or transforms."""
        settings, notes = self.settings, self.notes
        group_aware = [name for name, method in fitter.methods.items() if method.uses_group]
        notes.append(f"These use the group in each decision: {', '.join(group_aware)}.")
        if settings.tune_on == "test":
            notes.append(
                "Thresholds were tuned on the rows that measure them, which flatters them."
            )
        if fitter.non_sensitive:
            ranking = fitter.blinding.ranking
            by_treatment = ranking[ranking["treatment"] != "keep"].groupby("treatment", sort=False)
            phrases = [
                f"{treatment}s {format_list(proxies.index)}" for treatment, proxies in by_treatment
            ]
            notes.append(
                f"blind removes {format_list(fitter.sensitive)}. blind_proxies "
                + (
                    f"also {'; '.join(phrases)}."
                    if phrases
                    else "finds no proxy, so it is the same."
                )
            )
            if not fitter.blinding.retained_features:
                notes.append("That leaves no feature, so blind_proxies is left out.")


def _merge_tables(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """Return the baseline's rows of the first table, and the other methods' rows of the last."""
    first, last = tables[0], tables[-1]
    parts = first[first["method"] == "baseline"], last[last["method"] != "baseline"]
    return pd.concat(parts, ignore_index=True)


def _tabulate_coefficients(fitter: MitigationFitter) -> Records:
    """Return the baseline's coefficients in logits, per unit and per standard deviation.

    For a category, both columns hold the coefficient of its indicator.
    """
    scorer, features = fitter.scorer, fitter.training.features
    assert isinstance(scorer, LinearScorer)
    per_sd = DesignMatrixEncoder(
        features[list(scorer.weights)], fitter.training.weights
    ).standardise_weights(scorer)
    rows = [("(intercept)", "", scorer.intercept, scorer.intercept)]
    rows += [(name, "", per_sd[name], weight) for name, weight in scorer.weights.items()]
    for name, by_category in scorer.category_weights.items():
        rows += [(name, category, weight, weight) for category, weight in by_category.items()]
    columns = "feature", "category", "standardised", "per_unit"
    return [dict(zip(columns, row, strict=True)) for row in rows]
