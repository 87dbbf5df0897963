"""A regime resolved against one scenario's mechanisms."""

from fairveil.agents.engine.layout import MAX_CANDIDATES
from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.thresholds.constraints import NONE
from fairveil.scenarios.regimes import Regime
from fairveil.scenarios.schema.scenario import Scenario


class Disclosure:
    """The mechanisms that apply under `regime` in `scenario`, and those that applicants know of.

    Attributes
    ----------
    mechanisms
        The true mechanisms, in the order in which they apply.
    published
        The mechanisms that applicants initially consider possible. Empty if they know the truth.
    candidates
        All mechanisms that an applicant can come to believe in, starting with `published`.
    """

    def __init__(self, regime: Regime, scenario: Scenario) -> None:
        self.regime = regime
        self.constrained = regime.constraint != "none" or (
            regime.blind and scenario.decision_maker.postprocess
        )
        self.mechanisms = scenario.true_mechanisms if self.constrained else (NONE,)
        published = {"private": (NONE,), "pfa": scenario.candidates}
        self.published: tuple[str, ...] = published.get(regime.constraint, ())
        self.learns = regime.constraint == "pfa"
        leaks = scenario.agents.belief.leak or any(event.reveal for event in scenario.events)
        self.can_reveal = bool(leaks or not self.published)
        self.candidates = tuple(dict.fromkeys(self.published + self.mechanisms * self.can_reveal))
        if len(self.candidates) > MAX_CANDIDATES:
            raise InputError(
                "with the true mechanisms that agents may be told of, there are over "
                f"{MAX_CANDIDATES}.",
                key="agents.belief.candidates",
                hint="Remove some.",
            )

    @property
    def is_truthful(self) -> bool:
        """Whether every applicant is certain of the true mechanism in every round."""
        return not self.published or (
            len(self.mechanisms) == 1 and self.published == self.mechanisms
        )
