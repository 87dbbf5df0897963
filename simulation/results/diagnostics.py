"""Notes on a run: what was excluded, assumed or relaxed."""

from collections import Counter
from itertools import compress
from statistics import fmean

from fairveil.agents.recourse.optimality_gap import BUDGET_FACTOR
from fairveil.mechanisms.errors import format_list, join_with_and
from fairveil.mechanisms.metrics.verdicts import is_selective
from fairveil.mechanisms.notes import WarningNote
from fairveil.mechanisms.thresholds.constraints import NONE
from fairveil.mechanisms.thresholds.selection_rate import DEGENERATE_RULE_REASON
from fairveil.scenarios.groups import describe_unknown_groups, find_unknown_groups
from fairveil.scenarios.models.native_adapter import NativeScorerAdapter
from fairveil.scenarios.schema.decision_maker import LEARNERS
from fairveil.simulation.context import ScenarioContext
from fairveil.simulation.results.record import (
    FeatureChangeRecord,
    FitRecord,
    InferenceRecord,
    NetworkRecord,
    RefitRecord,
)


def collect_diagnostics(
    context: ScenarioContext,
    fits: list[FitRecord],
    refits: list[RefitRecord],
    moves: list[FeatureChangeRecord],
    network: NetworkRecord | None,
    unused_settings: list[str],
) -> list[str]:
    """Return all notes on a run, from its `context` and the given entries of its record."""
    return [
        *context.population.notes,
        *context.undeclared_relations.list_warnings(context.scenario.population),
        *unused_settings,
        *_describe_sample_and_selection_rate(context, fits),
        *_describe_group_use(context, fits),
        *_describe_fit_caveats(context, fits),
        *_describe_scorer_and_search(context, fits),
        *_describe_unchanged_features(moves),
        *_describe_interactions(context, network),
        *_describe_assumptions(context, fits, refits),
    ]


def _describe_sample_and_selection_rate(
    context: ScenarioContext, fits: list[FitRecord]
) -> list[str]:
    """Return notes on excluded groups, imputed labels and any fixed selection rate."""
    notes = []
    is_unknown = find_unknown_groups(context.scenario.population, context.groups)
    if is_unknown.any():
        notes.append(describe_unknown_groups(compress(context.groups, is_unknown)))
    if small_groups := list(compress(context.groups, ~context.compared & ~is_unknown)):
        notes.append(
            f"These groups have too few people to enter any gap: {format_list(small_groups)}."
        )
    if context.table and context.table.labelled is not None:
        notes.append(
            f"{(~context.table.labelled).sum():,} rows have no label. Theirs are drawn from a "
            "model of the others, so accuracy and welfare rest on that model holding for them too."
        )
    if selection_rates := [fit["acceptance"] for fit in fits if fit["acceptance"] is not None]:
        if context.scenario.decision_maker.capacity:
            return notes
        if context.scenario.decision_maker.acceptance:
            reason = "as asked"
        elif NONE in context.user_thresholds:
            reason = "as your unconstrained threshold does"
        else:
            reason = DEGENERATE_RULE_REASON
        note = (
            f"Every fitted rule accepts {fmean(selection_rates):.1%} of the training rows, "
            f"{reason}. decision_maker.acceptance sets this."
        )
        if NONE in context.user_thresholds and not is_selective(fmean(selection_rates)):
            note = WarningNote(
                f"{note} That is next to no rule at all: check the units of your threshold and of "
                "the model's columns."
            )
        has_fitted_rule = any(
            fit["is_substitute"] or fit["mechanisms"].keys() - context.user_thresholds.keys()
            for fit in fits
        )
        if has_fitted_rule or isinstance(note, WarningNote):
            notes.append(note)
    return notes


def _describe_assumptions(
    context: ScenarioContext, fits: list[FitRecord], refits: list[RefitRecord]
) -> list[str]:
    """Return notes on candidates, the calibrated cost weight, row weights and the training mode."""
    scenario, notes = context.scenario, []
    non_candidates = [name for name in scenario.true_mechanisms if name not in scenario.candidates]
    if non_candidates and "pfa" in context.regimes:
        notes.append(
            f"The true mechanism {format_list(non_candidates)} is not a candidate, so pfa cannot "
            "learn "
            "it."
        )
    if share := scenario.agents.cost.crossing:
        notes.append(
            f"The cost weight is {context.agent_parameters.typical_cost:g}, at which {share:.0%} "
            "of those "
            "below the unconstrained threshold move to it or beyond, on the first replicate's "
            "training rows."
        )
    true_mechanism = scenario.decision_maker.mechanism
    gaps = [
        fit["mechanisms"][true_mechanism].get("training_gap")
        for fit in fits
        if true_mechanism in fit["mechanisms"]
    ]
    if scenario.decision_maker.training == "strategic" and any(gaps):
        notes.append(
            f"After the response, {true_mechanism!r} leaves a gap of at most "
            f"{max(filter(None, gaps)):.4f} on the training rows. The tables show the gap among "
            "the held-out agents."
        )
    if scenario.population.weight:
        notes.append("The agents are copies of the held-out rows, in proportion to their weights.")
    if scenario.decision_maker.training == "retrain" and not refits:
        notes.append("The run ends before the first refit. decision_maker.retrain_every sets when.")
    if error_messages := [refit["failed"] for refit in refits if "failed" in refit]:
        notes.append(
            f"In {len(error_messages)} refits the old rule was kept. The first: {error_messages[0]}"
        )
    return notes


def _describe_interactions(context: ScenarioContext, network: NetworkRecord | None) -> list[str]:
    """Return notes on the user's `network` and on delayed outcomes."""
    scenario, notes = context.scenario, []
    if network and (lost_edge_count := network["edges"] - network["kept"]):
        is_thinned = network["heard"] < 0.9 * network["heard_in_table"]
        notes.append(
            f"Of your {network['edges']:,.0f} edges, {lost_edge_count:,.0f} "
            f"({lost_edge_count / network['edges']:.0%}) were lost to the split, which makes only "
            f"some rows agents. An agent hears {network['heard']:.2g} others, against "
            f"{network['heard_in_table']:.2g} in your table."
            + " So word of mouth is understated. To keep more, name whole communities as "
            "population.held_out." * is_thinned
        )
    if network and not network["edges"]:
        notes.append("Your network has no edges, so everyone learns alone.")
    decision_maker = scenario.decision_maker
    if scenario.agents.outcomes and not decision_maker.has_error_costs:
        notes.append(
            "Profit counts 1 for each qualified applicant who is accepted, and -1 for each other. "
            "decision_maker.false_negative_cost and false_positive_cost set those."
        )
    if (
        scenario.agents.outcomes
        and decision_maker.has_mechanism_scorers
        and decision_maker.training == "retrain"
    ):
        notes.append(
            "Refitted scorers meet their constraint on features, which outcomes do not change."
        )
    return notes


def _describe_unchanged_features(moves: list[FeatureChangeRecord]) -> list[str]:
    """Return a note on the mutable features that no agent changed in the last round."""
    changed_features = {change["feature"] for change in moves if change["share"]}
    unchanged_features = dict.fromkeys(
        change["feature"] for change in moves if change["feature"] not in {"", *changed_features}
    )
    note = (
        f"Nobody changed {format_list(unchanged_features)} in the last round: the scorer gives too "
        "little for that, or the limits or the costs rule it out."
    )
    # If no feature changed in the last round, agents may have moved earlier: omit the note.
    return [note] * bool(unchanged_features and changed_features)


def _describe_scorer_and_search(context: ScenarioContext, fits: list[FitRecord]) -> list[str]:
    """Return notes on the user's scorer, on ignored limits and on inexact recourse searches."""
    notes, kind_by_scorer = [], {fit["scorer"]: fit["kind"] for fit in fits}
    if user_scorer := context.extracted_scorer:
        notes += user_scorer.notes
        if context.table and context.table.held_out is None:
            notes.append(
                "If your scorer was fitted on the rows that are agents, accuracy is flattered."
            )
        blinded_fits = [fit for fit in fits if fit["scorer"] == "blinded"]
        if any(fit["inputs"] != user_scorer.scorer.inputs for fit in blinded_fits):
            substitute = (
                "boosted trees" if kind_by_scorer["blinded"] == "trees" else "a logistic regression"
            )
            notes.append(
                f"Your model cannot be refitted here, so the blinded scorer is {substitute} on its "
                "other features. Part of what sets rawlsian apart is that change of model."
            )
        elif blinded_fits:
            notes.append("Your model uses neither the group nor a proxy, so rawlsian keeps it.")
    if context.scenario.agents.moves == "free" and any(
        limits.explicit_values
        for limits in context.scenario.population.feature_constraints.values()
    ):
        notes.append("Moves are free, so the limits under population.mutable do not apply.")
    for scorer in kind_by_scorer:
        searches = [
            fit["search"]
            for fit in fits
            if fit["scorer"] == scorer and "mean" in fit.get("search", ())
        ]
        if searches:
            notes.append(
                f"On the {scorer} scorer, the search did not try every move for "
                f"{1 - fmean(search['exact'] for search in searches):.0%} of the rows. Against one "
                f"{BUDGET_FACTOR} times as long, {sum(search['sampled'] for search in searches):,} "
                "agents "
                f"below the threshold miss {fmean(search['mean'] for search in searches):.4f} of "
                "utility on average, and at most "
                f"{max(search['most'] for search in searches):.4f}. Acceptance is worth 1."
            )
    return notes


def _describe_group_use(context: ScenarioContext, fits: list[FitRecord]) -> list[str]:
    """Return notes on where the scorer or the thresholds use the group, and what blinding drops."""
    notes = []
    regimes = context.regimes
    unblinded_regimes = [
        name for name, disclosure in regimes.items() if not disclosure.regime.blind
    ]
    inputs = {name for fit in fits if fit["scorer"] == "full" for name in fit["inputs"]}
    if user_scorer := context.extracted_scorer:
        inputs = set(user_scorer.used_columns) if inputs else set()
    if sensitive_inputs := [name for name in context.roles.sensitive if name in inputs]:
        notes.append(
            f"The scorer takes {format_list(sensitive_inputs)} as "
            f"input{_format_regimes(unblinded_regimes, context)}."
        )
    if context.scenario.decision_maker.has_mechanism_scorers:
        notes += _describe_mechanism_scorers(context, fits)
    elif constrained_regimes := [
        name for name, regime in regimes.items() if regime.mechanisms != (NONE,)
    ]:
        notes.append(
            f"The threshold depends on the group{_format_regimes(constrained_regimes, context)}."
        )
    if blinded_fits := [fit for fit in fits if fit["scorer"] == "blinded"]:
        proxies = dict.fromkeys(name for fit in blinded_fits for name in fit["proxies"])
        proxy_clause = (
            f"and these proxies: {format_list(proxies)}" if proxies else "and finds no proxy"
        )
        notes.append(f"Blinding drops {format_list(context.roles.sensitive)} {proxy_clause}.")
    return notes


def _format_regimes(regimes: list[str], context: ScenarioContext) -> str:
    """Return the clause " in `regimes`", or "" if the run has only one regime."""
    return f" in {join_with_and(regimes)}" * (len(context.regimes) > 1)


def _describe_mechanism_scorers(context: ScenarioContext, fits: list[FitRecord]) -> list[str]:
    """Return the notes for `enforce: scorer`, under which each mechanism has a separate scorer."""
    decision_maker = context.scenario.decision_maker
    notes = [
        "No decision uses the group: each mechanism is a scorer with one threshold for all."
        + " So decision_maker.use_sensitive does not apply." * decision_maker.use_sensitive
    ]
    fixed_mechanisms = list(decision_maker.thresholds)
    for name, scorer_setting in decision_maker.scorers.items():
        if name in fits[0]["mechanisms"] and (
            model := context.cache.get_user_model(scorer_setting)
        ):
            notes += [
                type(note)(f"{name!r}: {note}")
                for note in context.extract_scorer(scorer_setting, name).notes
            ]
            if isinstance(model.model, NativeScorerAdapter) and name in fixed_mechanisms:
                notes.append(f"{name!r} meets its constraint only at its own threshold, not yours.")
            fixed_mechanisms += [name] * (
                isinstance(model.model, NativeScorerAdapter) and name not in fixed_mechanisms
            )
    if fixed_mechanisms:
        notes.append(
            "These keep their own thresholds, at any volume or tolerance: "
            f"{format_list(fixed_mechanisms)}."
        )
    if base_mechanisms := [
        name
        for name in decision_maker.thresholds
        if name != NONE and name not in decision_maker.scorers
    ]:
        notes.append(
            f"Your thresholds for {format_list(base_mechanisms)} lie on the plain scorer, under no "
            "constraint."
        )
    inferences_by_label: dict[str, list[InferenceRecord]] = {}
    for fit in fits:
        for name, inference in fit.get("inference", {}).items():
            label = "blinded " * (fit["scorer"] == "blinded") + repr(name)
            inferences_by_label.setdefault(label, []).append(inference)
    protected, reference = context.groups[context.protected], context.groups[context.reference]
    column = " & ".join(context.population.group_columns)
    for label, inferences in inferences_by_label.items():
        feature_counts = Counter(
            feature for inference in inferences for feature in inference["leans_more_on"]
        )
        majority_features = [
            feature
            for feature, count in feature_counts.most_common()
            if 2 * count > len(inferences)
        ]
        notes.append(
            f"The {label} scorer's change from the plain one picks out {column} = {protected} "
            f"against {reference} with an AUC of "
            f"{fmean(inference['group_auc'] for inference in inferences):.2f} among the agents "
            "(0.5 is chance)."
            + f" It leans more on {format_list(majority_features)}."
            * bool(majority_features)
        )
    trained_mechanisms = {
        name
        for fit in fits
        for name, mechanism in fit["mechanisms"].items()
        if "tolerance" in mechanism
    }
    if trained_mechanisms and decision_maker.scorer not in LEARNERS:
        substitute = "logistic regressions" if fits[0]["kind"] == "linear" else "boosted trees"
        notes.append(
            f"Your scorer cannot be trained under a constraint, so those of "
            f"{format_list(sorted(trained_mechanisms))} are {substitute} on its features. Part of "
            "what "
            "sets them apart is that change of model."
        )
    return notes


def _describe_fit_caveats(context: ScenarioContext, fits: list[FitRecord]) -> list[str]:
    """Return notes on incomparable costs, rules fitted on the agents, and relaxed tolerances."""
    notes = []
    if context.score_column and "rawlsian" in context.regimes:
        notes.append(
            "Costs under rawlsian are not comparable with the others: its agents move on a "
            "refitted scorer, not on your score."
        )
    fitted_rules = [
        name if not fit["is_substitute"] else "the blinded scorer"
        for fit in fits
        for name in fit["mechanisms"]
        if fit["is_substitute"] or name not in context.user_thresholds
    ]
    if fitted_rules and not context.is_split:
        notes.append(
            "With your scores and thresholds every row is an agent, so these were fitted on the "
            f"agents themselves: {join_with_and(list(dict.fromkeys(fitted_rules)))}."
        )
    relaxed_tolerances: dict[str, list[float]] = {}
    for fit in fits:
        for name, mechanism in fit["mechanisms"].items():
            if mechanism.get("relaxed"):
                label = f"{name!r}" + " on the blinded scorer" * (fit["scorer"] == "blinded")
                relaxed_tolerances.setdefault(label, []).append(mechanism["tolerance"])
    notes += [
        f"The tolerance of {label} was relaxed, to as much as {max(tolerances):g}, in "
        f"{len(tolerances)} of {context.replicate_count} replicates: no useful rule met it."
        for label, tolerances in relaxed_tolerances.items()
    ]
    return notes
