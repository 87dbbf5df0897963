from .api import Result as Result
from .api import load as load
from .api import run as run
from .auditing.api import Audit as Audit
from .auditing.api import audit as audit
from .mechanisms.errors import InputError as InputError
from .mechanisms.estimators.blinder import Blinder as Blinder
from .mechanisms.estimators.fair_classifier import FairClassifier as FairClassifier
from .mechanisms.estimators.threshold_classifier import ThresholdClassifier as ThresholdClassifier
from .mechanisms.estimators.threshold_rule import RandomisedRule as RandomisedRule
from .mechanisms.estimators.threshold_rule import ThresholdRule as ThresholdRule
from .mechanisms.estimators.threshold_rule import fit_randomised as fit_randomised
from .mechanisms.estimators.threshold_rule import fit_thresholds as fit_thresholds
from .mechanisms.metrics.measurement import Measurement as Measurement
from .mechanisms.metrics.measurement import measure as measure
from .scenarios.loader import load_scenario as load_scenario
from .scenarios.schema.scenario import Scenario as Scenario
from .simulation.applicant import Applicant as Applicant
from .simulation.decision_maker import DecisionMaker as DecisionMaker
from .simulation.model import StrategicModel as StrategicModel
from .studies.disclosure_design import design as design
from .studies.replication.api import reproduce as reproduce
from .studies.replication.verdicts import judge_claims as judge_claims
from .studies.sensitivity import explore as explore
from .studies.study import Study as Study

__version__: str
