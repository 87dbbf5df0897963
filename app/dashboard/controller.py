"""The run that corresponds to one browser tab's form entries."""

from dataclasses import dataclass, field
from functools import cached_property

from fairveil.agents.engine.backend import BackendName
from fairveil.dashboard.controls import Entries, FormSection, find_matching_keys, format_error
from fairveil.dashboard.run import InteractiveRun
from fairveil.dashboard.scenario_form import ScenarioForm, describe_fallback
from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.runtime.cache import LruCache
from fairveil.scenarios.loader import load_scenario, to_yaml
from fairveil.scenarios.schema.scenario import Scenario
from fairveil.simulation.calibration import build_context
from fairveil.simulation.context import ScenarioContext
from fairveil.simulation.population_cache import PopulationCache


@dataclass(frozen=True)
class ScenarioPreset:
    """A base scenario, with the cached fits and audits that all tabs using it share."""

    scenario: Scenario
    upload_name: str | None = None
    audits: LruCache = field(default_factory=lambda: LruCache(4))

    @cached_property
    def scenario_context(self) -> ScenarioContext:
        """The context of the scenario with one replicate, and without a sweep or a trace."""
        return build_context(load_scenario(self.scenario, replicates=1, sweep={}, trace=None))


class RunController:
    """The owner of a tab's run. It applies valid entries; others keep their last valid value."""

    def __init__(self, preset: ScenarioPreset, backend: BackendName = "auto") -> None:
        """Start from `preset`. No run exists until `apply_entries` is called."""
        self.preset, self._backend = preset, backend
        self.scenario_context = preset.scenario_context
        self.run: InteractiveRun | None = None
        self.error_message = ""  # The reason why `run` is None.
        self.field_errors: dict[str, str] = {}
        self._requested_entries: Entries | None = None
        self._applied_entries: Entries = {}

    def apply_entries(self, requested_entries: Entries) -> None:
        """Restart the run if `requested_entries` define a different scenario.

        While the scenario is invalid, one entry at a time is reverted and recorded in
        `field_errors`: the last one that matches the error's key, else the last one that was
        already invalid, else the last one.
        """
        if requested_entries == self._requested_entries:
            return
        self._form = form = ScenarioForm(self.preset.scenario_context, requested_entries)
        entries = {key: entry for key, entry in requested_entries.items() if key in form.controls}
        errors: dict[str, InputError] = {}
        while error := self._start_run(entries):
            changed_keys = [
                key for key in entries if entries[key] != self._applied_entries.get(key)
            ]
            if not (candidate_keys := changed_keys or list(entries)):
                self.abort_run(error)
                break
            previously_invalid_keys = [key for key in candidate_keys if key in self.field_errors]
            key = (
                find_matching_keys(error, candidate_keys)
                or previously_invalid_keys
                or candidate_keys
            )[-1]
            errors.setdefault(key, error)
            del entries[key]
            if changed_keys and key in self._applied_entries:
                entries[key] = self._applied_entries[key]
        self._requested_entries, self._applied_entries = dict(requested_entries), entries
        effective_entries = form.build_entries(self.scenario_context)
        self.field_errors = {
            key: format_error(error, form.controls, key)
            + describe_fallback(effective_entries[key]) * bool(self.run)
            for key, error in errors.items()
        }
        # Entries of a disabled section stay visible, so that they apply once it is enabled.
        inactive_entries = {
            key: entry for key, entry in entries.items() if effective_entries[key] == ""
        }
        self._displayed_entries = (
            effective_entries | inactive_entries | {key: requested_entries[key] for key in errors}
        )

    def build_sections(self) -> list[FormSection]:
        """Return the form's sections with the current entries and their errors."""
        return self._form.build_sections(self._displayed_entries, self.field_errors)

    def get_invalid_labels(self) -> dict[str, str]:
        """Return the label of each field whose entry was not applied, by key."""
        return {key: self._form.controls[key].label for key in self.field_errors}

    def format_scenario(self) -> str:
        """Return the scenario as YAML, with an uploaded table replaced by its file name."""
        scenario = self.scenario_context.scenario
        if file_name := self.preset.upload_name:
            scenario = load_scenario(scenario, population={"data": None, "file": file_name})
        return to_yaml(scenario)

    def abort_run(self, error: InputError) -> None:
        """Close the run and record `error` in `error_message`."""
        self.close()
        self.error_message = format_error(error, self._form.controls)

    def close(self) -> None:
        """Release the run's models."""
        if self.run:
            self.run.close()
        self.run = None

    def _start_run(self, entries: Entries) -> InputError | None:
        """Start a run for `entries` unless the scenario is unchanged, and return any error."""
        try:
            scenario = self._form.build_scenario(entries)
            if self.run and scenario.model_dump() == self.scenario_context.scenario.model_dump():
                return None
            context = build_context(scenario, self._get_population_cache(scenario))
            run = InteractiveRun(context.check_derived_features(), self._backend)
        except InputError as error:
            return error
        self.close()
        self.run, self.scenario_context, self.error_message = run, run.context, ""
        return None

    def _get_population_cache(self, scenario: Scenario) -> PopulationCache:
        """Return a cache that holds the population of `scenario`, or a new one.

        Different mutable features require the table to be read again. That result is private to
        this controller, so that it does not accumulate in the preset's shared cache.
        """
        key = PopulationCache.compute_key(scenario)
        caches = (
            context.cache for context in (self.preset.scenario_context, self.scenario_context)
        )
        return next((cache for cache in caches if key in cache.populations), PopulationCache())
