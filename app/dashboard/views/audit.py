"""The Audit view: a static audit of the run's table."""

from typing import Any

from fairveil.auditing import report
from fairveil.auditing.api import Audit, run_audit
from fairveil.auditing.settings import CONSTRAINT_NAMES
from fairveil.dashboard.controls import Control, FormField
from fairveil.dashboard.run import InteractiveRun
from fairveil.dashboard.views.context import ViewContent, ViewContext
from fairveil.mechanisms.errors import InputError
from fairveil.reporting.document import Block, Paragraph

CONSTRAINT_CONTROL = Control(
    "constraint", "Constraint to audit", "", "select", tuple(CONSTRAINT_NAMES)
)


def render_audit(context: ViewContext) -> ViewContent:
    """Render the audit under the selected constraint. The preset caches the result."""
    scenario = context.run.context.scenario
    decision_maker = scenario.decision_maker
    requested_constraint = (
        context.request.constraint if context.request.constraint in CONSTRAINT_NAMES else None
    )
    options: dict[str, Any] = scenario.get_audit_constraint(requested_constraint) | {"folds": 0}
    constraint = options["constraint"]
    is_true_constraint = constraint == decision_maker.true_mechanism.constraint_name
    qualifier = (
        "the true mechanism's"
        if is_true_constraint
        else f"though the true mechanism is {decision_maker.mechanism}"
    )
    blocks: list[Block] = [
        Paragraph(
            f"This audits the table under {constraint}, {qualifier}, with seed {scenario.seed} "
            "and no cross-validation. Nobody moves in an audit, so it is the same in every round. "
            "A rule that is fitted here gets its own split, so its rates differ a little from "
            "today's."
        )
    ]
    audit_keys = {key: value for key, value in scenario.audit_options.items() if key != "data"}
    try:
        blocks += context.preset.audits.get_or_compute(
            repr(audit_keys | options),
            lambda: list(report.build_full_report(_run_audit(context.run, options))),
        )
    except InputError as error:
        blocks.append(Paragraph(f"The audit cannot be made. {error}"))
    return ViewContent(context.round, [FormField(CONSTRAINT_CONTROL, constraint)], blocks)


def _run_audit(run: InteractiveRun, options: dict[str, Any]) -> Audit:
    """Audit the table of `run` with `options`, or its training rows if the data is synthetic."""
    scenario = run.context.scenario
    if run.context.table:
        return run_audit(scenario, options)
    rows = run.replicate.sample.training
    roles: dict[str, Any] = {
        "label": "is qualified",
        "favourable": "true",
        "group": rows.group_columns,
    }
    keys = ("scorer", "seed", "use_sensitive", "protected", "reference", "unknown_groups")
    roles |= {key: scenario.audit_options.get(key) for key in keys}
    return run_audit(rows.features.assign(**{"is qualified": rows.labels}), roles | options)
