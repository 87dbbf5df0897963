"""The table of settings that cannot be combined, from which `docs/compatibility.md` is rendered."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from fairveil.mechanisms.errors import InputError, format_list
from fairveil.mechanisms.mechanism import parse_mechanism_name
from fairveil.mechanisms.thresholds.constraints import NONE
from fairveil.mechanisms.thresholds.randomised import LINEAR_CONSTRAINTS

TABLE_ONLY_KEYS = (
    "label", "favourable", "group", "only_groups", "bands", "drop", "categorical", "weight",
    "held_out", "score", "decision", "bootstrap", "person", "where", "missing", "columns",
    "derived", "classes",
)  # fmt: skip
GROUP_THRESHOLDS_REASON = (
    "under 'enforce: scorer' no decision uses the group. Give one number, for all."
)

_ENFORCE_SCORER = "`decision_maker.enforce: scorer`"
_GAUSSIAN = "`population.gaussian`"
_UNFITTED_SCORER = "`decision_maker.scorer` that is not a fitted model"
_SCORER_PER_MECHANISM = ", and 'enforce: scorer' has a scorer for each mechanism."
_REMOVE_IT, _REMOVE_EITHER = "Leave it out.", "Leave one of the two out."


@dataclass(frozen=True)
class Incompatibility:
    """Two settings that cannot be combined, and the parts of the resulting `InputError`.

    `setting` and `other_setting` are Markdown, with the keys as a user writes them. `predicate`
    takes the validated section and returns a true value if it has both settings. That value
    replaces any `{}` in `key`, `reason` and `hint`.
    """

    setting: str
    other_setting: str
    predicate: Callable[[Any], object]
    key: str
    reason: str
    hint: str = ""

    def create_error(self, value: object) -> InputError:
        """Return the error for this combination, given the `value` that `predicate` returned."""
        key, reason, hint = (text.format(value) for text in (self.key, self.reason, self.hint))
        return InputError(reason, key=key, hint=hint)


def _find_set_key(settings: Any, *keys: str) -> str | None:
    """Return the first of `keys` whose value in `settings` is not None."""
    return next((key for key in keys if getattr(settings, key) is not None), None)


def _find_table_only_key(population: Any) -> str | None:
    """Return the first key that describes a table, if `population` is Gaussian."""
    keys = TABLE_ONLY_KEYS if population.gaussian else ()
    return next((key for key in keys if getattr(population, key)), None)


def _find_column_key(decision_maker: Any) -> str | None:
    """Return the first key of `decision_maker` that names a table's columns."""
    if decision_maker.decline_if:
        return "decline_if"
    economics = decision_maker.economics
    return "economics.exposure" if economics and economics.exposure else None


def _find_group_thresholds(decision_maker: Any) -> str | None:
    """Return the first mechanism with thresholds by group, under `enforce: scorer`."""
    thresholds = decision_maker.thresholds if decision_maker.enforce == "scorer" else {}
    return next((name for name in thresholds if isinstance(thresholds[name], dict)), None)


def _list_postprocessing_choices(scenario: Any) -> str | None:
    """List the mechanisms that `postprocess` allows, if a true mechanism is not one of them."""
    decision_maker = scenario.decision_maker
    if not decision_maker.postprocess or all(
        decision_maker.get_mechanism(name).constraint for name in scenario.true_mechanisms
    ):
        return None
    return format_list(decision_maker.fitted_mechanisms)


def _create_training_row(key: str, get_names: Callable[[Any], Iterable[str]]) -> Incompatibility:
    """Return the row for the mechanisms under `key`, which `get_names` reads from a scenario."""

    def find_untrainable_mechanism(scenario: Any) -> str | None:
        """Return the first mechanism that needs a trained scorer, but has no linear constraint."""
        decision_maker = scenario.decision_maker
        for name in get_names(scenario) if decision_maker.enforce == "scorer" else ():
            if name not in decision_maker.thresholds | decision_maker.scorers and (
                decision_maker.get_mechanism(name).constraint_name
                not in (NONE, *LINEAR_CONSTRAINTS)
            ):
                return name
        return None

    return Incompatibility(
        _ENFORCE_SCORER,
        f"`{key}` with another constraint than {format_list(LINEAR_CONSTRAINTS)}, and without your "
        "own threshold or scorer for it",
        find_untrainable_mechanism,
        key,
        f"a scorer can be trained under {format_list(LINEAR_CONSTRAINTS)}, but not under {{!r}}.",
        "Choose one of those, or 'enforce: thresholds'.",
    )


# Keyed by the section that the predicates receive. The first row that matches is reported.
INCOMPATIBILITIES: dict[str, list[Incompatibility]] = {
    "data_source": [
        Incompatibility(
            "`population.columns`",
            "`population.dataset`, or a DataFrame",
            lambda source: source.columns and (source.dataset or hasattr(source.data, "columns")),
            "population.columns",
            "it names the columns of a file.",
            _REMOVE_IT,
        ),
    ],
    "population": [
        Incompatibility(
            _GAUSSIAN,
            f"any of {', '.join(f'`{key}`' for key in TABLE_ONLY_KEYS)} under `population`",
            _find_table_only_key,
            "population.{}",
            "Gaussian groups have no use for it.",
            "Remove it.",
        ),
    ],
    "scorer": [
        Incompatibility(
            "`decision_maker.scorer_columns`",
            _UNFITTED_SCORER,
            lambda settings: settings.scorer_columns and settings.learner is not None,
            "decision_maker.scorer_columns",
            "it is for a fitted model.",
            _REMOVE_IT,
        ),
        Incompatibility(
            "`decision_maker.scorer_categories`",
            _UNFITTED_SCORER,
            lambda settings: settings.scorer_categories and settings.learner is not None,
            "decision_maker.scorer_categories",
            "it is for a fitted model.",
            _REMOVE_IT,
        ),
    ],
    "objective": [
        Incompatibility(
            "`decision_maker.economics`",
            "`decision_maker.false_positive_cost` or `decision_maker.false_negative_cost`",
            lambda settings: (
                settings.economics
                and _find_set_key(settings, "false_positive_cost", "false_negative_cost")
            ),
            "decision_maker.{}",
            "the gain and the loss under 'economics' are the costs of the errors.",
            _REMOVE_IT,
        ),
    ],
    "mechanism_scorer": [
        Incompatibility(
            "`decision_maker.scorers.NAME.higher_is: worse`",
            "`decision_maker.scorers.NAME.scorer` that is not a fitted model",
            lambda settings: settings.higher_is == "worse" and settings.learner is not None,
            "decision_maker.scorers",
            "'higher_is' is for a fitted model.",
            _REMOVE_IT,
        ),
    ],
    "decision_maker": [
        Incompatibility(
            "`decision_maker.capacity`",
            "a different `decision_maker.acceptance`",
            lambda settings: (
                settings.capacity and settings.acceptance not in (None, settings.capacity)
            ),
            "decision_maker.acceptance",
            "rules are fitted at the capacity, so give it or decision_maker.capacity, not both.",
        ),
        Incompatibility(
            "`decision_maker.capacity`",
            "`decision_maker.random_acceptance` that is as large, or larger",
            lambda settings: settings.capacity and settings.random_acceptance >= settings.capacity,
            "decision_maker.random_acceptance",
            "that alone would fill the capacity.",
            "Lower it.",
        ),
        Incompatibility(
            "`decision_maker.observes: accepted`",
            "`decision_maker.training` other than `retrain`",
            lambda settings: settings.observes == "accepted" and settings.training != "retrain",
            "decision_maker.observes",
            "only refits see new labels.",
            "Add 'training: retrain'.",
        ),
        Incompatibility(
            "`decision_maker.scorers`",
            "`decision_maker.enforce: thresholds`",
            lambda settings: settings.scorers and settings.enforce != "scorer",
            "decision_maker.scorers",
            "it needs 'enforce: scorer'.",
            "Add that.",
        ),
        Incompatibility(
            _ENFORCE_SCORER,
            "`decision_maker.thresholds` by group",
            _find_group_thresholds,
            "decision_maker.thresholds.{}",
            GROUP_THRESHOLDS_REASON,
        ),
        Incompatibility(
            _ENFORCE_SCORER,
            "`decision_maker.training: strategic`",
            lambda settings: settings.enforce == "scorer" and settings.training == "strategic",
            "decision_maker.training",
            "'strategic' fits a threshold for each group, which 'enforce: scorer' rules out.",
            "Use 'retrain'.",
        ),
        Incompatibility(
            "`decision_maker.mechanism` with a tolerance, as in `dp@0.05`",
            "`decision_maker.tolerance` as one number",
            lambda settings: (
                parse_mechanism_name(settings.mechanism)[1] is not None
                and isinstance(settings.tolerance, float)
                and settings.mechanism
            ),
            "decision_maker.tolerance",
            "{!r} has its own.",
            "Remove one.",
        ),
    ],
    "cost": [
        Incompatibility(
            "`agents.cost.p`",
            "`agents.cost.shape` other than `lp`",
            lambda cost: cost.p and cost.shape != "lp",
            "agents.cost.p",
            "it needs 'shape: lp'.",
            "Add that, or leave it out.",
        ),
    ],
    "network": [
        Incompatibility(
            "`agents.network.over` or `agents.network.directed`",
            "no `agents.network.edges`",
            lambda network: network.edges is None and _find_set_key(network, "over", "directed"),
            "agents.network.{}",
            "it is for networks that come with 'edges'.",
            _REMOVE_IT,
        ),
        Incompatibility(
            "`agents.network.neighbours` or `agents.network.homophily`",
            "`agents.network.edges`",
            lambda network: (
                network.edges is not None and _find_set_key(network, "neighbours", "homophily")
            ),
            "agents.network.{}",
            "it is for networks that are generated.",
            _REMOVE_IT,
        ),
    ],
    "agents": [
        Incompatibility(
            "`agents.network`",
            "`agents.belief.shared: true`",
            lambda agents: agents.network and agents.belief.shared,
            "agents.network",
            "under belief.shared everyone hears their whole group already.",
            _REMOVE_EITHER,
        ),
    ],
    "scenario": [
        Incompatibility(
            "`decision_maker.postprocess: true`",
            "a true mechanism that only `decision_maker.thresholds` or `.scorers` defines",
            _list_postprocessing_choices,
            "decision_maker.postprocess",
            "your own thresholds and models do not apply to the blinded scorer.",
            "Set it to false, or use one of {}.",
        ),
        Incompatibility(
            _ENFORCE_SCORER,
            "`population.score` without a fitted model",
            lambda scenario: scenario.decision_maker.enforce == "scorer" and scenario.score_column,
            "population.score",
            f"a column of scores cannot be trained again{_SCORER_PER_MECHANISM}",
            _REMOVE_EITHER,
        ),
        Incompatibility(
            _ENFORCE_SCORER,
            "`agents.moves: free`",
            lambda scenario: (
                scenario.decision_maker.enforce == "scorer" and scenario.agents.moves == "free"
            ),
            "agents.moves",
            f"free moves follow one scorer's line{_SCORER_PER_MECHANISM}",
            _REMOVE_EITHER,
        ),
        Incompatibility(
            _ENFORCE_SCORER,
            "a function as `agents.policy`",
            lambda scenario: (
                scenario.decision_maker.enforce == "scorer" and scenario.agents.user_policy
            ),
            "agents.policy",
            f"your function sees scores on one scorer only{_SCORER_PER_MECHANISM}",
            _REMOVE_EITHER,
        ),
        _create_training_row(
            "decision_maker.mechanism", lambda scenario: [scenario.decision_maker.mechanism]
        ),
        _create_training_row("events", lambda scenario: scenario.true_mechanisms),
        _create_training_row("agents.belief.candidates", lambda scenario: scenario.candidates),
        Incompatibility(
            "`agents.belief.likelihood: gaussian`",
            "`decision_maker.noise: 0`",
            lambda scenario: (
                scenario.agents.belief.likelihood == "gaussian"
                and not scenario.decision_maker.noise
            ),
            "agents.belief.likelihood",
            "'gaussian' takes its width from decision_maker.noise.",
            "Set that above 0.",
        ),
        Incompatibility(
            _GAUSSIAN,
            "a `column` or `columns` under `agents`",
            lambda scenario: (
                scenario.population.gaussian and next(iter(scenario.agents.columns.values()), None)
            ),
            "{}",
            "Gaussian groups have no such column.",
            "Give a distribution.",
        ),
        Incompatibility(
            _GAUSSIAN,
            "`decision_maker.decline_if` or `decision_maker.economics.exposure`",
            lambda scenario: (
                scenario.population.gaussian and _find_column_key(scenario.decision_maker)
            ),
            "decision_maker.{}",
            "it reads the columns of a table.",
            _REMOVE_IT,
        ),
        Incompatibility(
            _GAUSSIAN,
            "`agents.network.edges`",
            lambda scenario: (
                scenario.population.gaussian
                and scenario.agents.network
                and scenario.agents.network.edges
            ),
            "agents.network.edges",
            "Gaussian groups have no people or rows to join.",
            "Give a number of neighbours.",
        ),
        Incompatibility(
            "`population.score`",
            "`decision_maker.scorer: boosting`, or an unfitted estimator",
            lambda scenario: (
                scenario.score_column and scenario.decision_maker.learner != "logistic"
            ),
            "decision_maker.scorer",
            "beside population.score it has to be the fitted model that gave those scores.",
            _REMOVE_EITHER,
        ),
        Incompatibility(
            "`population.score` beside a fitted model",
            "no `population.mutable`",
            lambda scenario: (
                scenario.population.score
                and not scenario.score_column
                and scenario.population.mutable is None
            ),
            "population.mutable",
            "missing.",
            "List the features that applicants can change.",
        ),
        Incompatibility(
            "`population.decision`",
            _UNFITTED_SCORER,
            lambda scenario: (
                scenario.population.decision and scenario.decision_maker.learner is not None
            ),
            "population.decision",
            "a run uses it only to check a fitted model.",
            "Give that as decision_maker.scorer, or list the column under population.drop.",
        ),
        Incompatibility(
            "`population.higher_is: worse`",
            "neither `population.score` nor a fitted model",
            lambda scenario: (
                scenario.population.higher_is == "worse"
                and not scenario.population.score
                and scenario.decision_maker.learner is not None
            ),
            "population.score",
            "missing, though the score is described.",
            "Name it.",
        ),
        Incompatibility(
            "`decision_maker.fit_weights: true`",
            "`population.score`, another `scorer` than `logistic`, or another `training` than "
            "`strategic`",
            lambda scenario: (
                scenario.decision_maker.fit_weights
                and (
                    scenario.population.score
                    or scenario.decision_maker.learner != "logistic"
                    or scenario.decision_maker.training != "strategic"
                )
            ),
            "decision_maker.fit_weights",
            "it needs 'training: strategic' and 'scorer: logistic'.",
        ),
    ],
}


def check_compatibility(section: str, settings: object) -> None:
    """Raise the error of the first row under `section` whose predicate matches `settings`."""
    for row in INCOMPATIBILITIES[section]:
        if value := row.predicate(settings):
            raise row.create_error(value)


def render_markdown() -> str:
    """Return the text of `docs/compatibility.md`."""
    rows = [
        f"| {row.setting} | {row.other_setting} | {row.create_error('NAME')} |"
        for section_rows in INCOMPATIBILITIES.values()
        for row in section_rows
    ]
    return _PAGE_HEADER + "\n".join(rows) + "\n"


_PAGE_HEADER = """\
# Settings that cannot be combined

A scenario with any of these combinations is refused when it loads, before any data are read. From
Python that is an `InputError`, and from the command line exit status 2. Checks that need the data
come later. [Scenarios](scenarios.md) describes each key.

<!-- Generated from scenarios/schema/compatibility.py. To regenerate it, run:
python -c "from fairveil.scenarios.schema.compatibility import *; print(render_markdown(), end='')"
-->

| Setting | Refused with | Error message |
| --- | --- | --- |
"""
