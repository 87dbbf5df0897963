"""The lender's profit in a run."""

from fairveil.mechanisms.typing import Floats
from fairveil.scenarios.schema.scenario import Scenario
from fairveil.simulation.results.record import TodayRecord

# The key among today's measures that holds the profit on one good loan of the mean exposure.
LOAN_PROFIT = "good_loan_profit"


def has_profit(scenario: Scenario) -> bool:
    """Return whether `profit` is a measure of `scenario`."""
    return bool(scenario.decision_maker.economics or scenario.agents.outcomes)


def compute_profit(scenario: Scenario, good_exposure: Floats, bad_exposure: Floats) -> Floats:
    """Return the profit on accepted loans with these total exposures, or counts without any."""
    loss, gain = scenario.decision_maker.costs
    return gain * good_exposure - loss * bad_exposure


def get_loan_profit(today: TodayRecord | None) -> float:
    """Return the profit on one good loan of the mean exposure, or 1 if `today` does not hold it."""
    return today["measures"].get(LOAN_PROFIT, 1.0) if today else 1.0
