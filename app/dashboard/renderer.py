"""The rendering of a view request as HTML fragments and a Plotly figure."""

import io
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader

from fairveil.agents.engine.backend import BackendName
from fairveil.dashboard.controller import RunController, ScenarioPreset
from fairveil.dashboard.controls import Control, FormField
from fairveil.dashboard.sessions import Session
from fairveil.dashboard.view_request import UPLOAD_NAME, ViewRequest
from fairveil.dashboard.views import agent, audit, metrics, scores
from fairveil.dashboard.views.context import ViewContent, ViewContext
from fairveil.mechanisms.errors import InputError
from fairveil.reporting import html
from fairveil.reporting.document import Notes
from fairveil.simulation.results.io import write_table

VIEWS: dict[str, Callable[[ViewContext], ViewContent]] = {
    "rounds": metrics.render_rounds,
    "answer": metrics.render_answer,
    "population": scores.render_population,
    "scores": scores.render_scores,
    "beliefs": metrics.render_beliefs,
    "agent": agent.render_agent,
    "audit": audit.render_audit,
}
TEMPLATES = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True)
TEMPLATES.filters["file_name"] = lambda path: Path(path).name
NO_UPLOAD_MESSAGE = (
    "These settings are for an uploaded table. A link does not carry it, and the server keeps it "
    "only while its tab is open. Upload it again, or choose a data set."
)


class PageRenderer:
    """The renderer of all pages of one server."""

    def __init__(self, presets: Mapping[str, ScenarioPreset], backend: BackendName) -> None:
        """Offer `presets` by name. The first is the default."""
        self._presets, self._backend = presets, backend

    def render_view(self, session: Session, request: ViewRequest) -> dict[str, Any]:
        """Return the JSON response to `request`, with HTML fragments by element ID in `parts`.

        `round` is less than `target_round` if the time slice ended first. The page then repeats
        the request.
        """
        controller, content, error_message = None, ViewContent(0, [], []), ""
        try:
            controller = self.get_controller(session, request)
            content, error_message = _render_content(controller, request), controller.error_message
        except InputError as error:
            error_message = str(error)
        run, form = controller and controller.run, session.upload_form
        preset = controller.preset if controller else None
        round_count = run.context.scenario.rounds if run else 0
        notes = Notes(controller.scenario_context.population.notes if controller else ())
        macros: Any = TEMPLATES.get_template("parts.html.jinja").module
        return {
            "run": run.name if run else "",
            "round": content.round,
            "target_round": min(request.round, round_count),
            "rounds": round_count,
            "agent": request.agent,
            "figure": content.figure and html.serialize_figure(content.figure),
            "parts": {
                "description": macros.render_description(
                    preset and (preset.upload_name or preset.scenario.description)
                ),
                "run-errors": macros.render_errors(
                    error_message, controller.get_invalid_labels() if controller else {}
                ),
                "notes": macros.render_notes(notes.warnings, notes.remarks),
                "source": macros.render_source(
                    self._build_preset_picker(session, request), session.upload_preset
                ),
                "settings": macros.render_form(
                    controller.build_sections() if controller else (), "settings", 3
                ),
                "pickers": macros.render_pickers(content.pickers, request.view == "agent" and run),
                "above": html.render_blocks(content.above),
                "below": html.render_blocks(content.below),
                "upload": macros.render_upload(form, form and form.field_errors.get("")),
            },
        }

    def build_download(self, session: Session, request: ViewRequest, name: str) -> bytes:
        """Return the file `name`: "scenario", or "rounds" or "groups" up to `request.round`."""
        controller = self.get_controller(session, request)
        if name == "scenario":
            return controller.format_scenario().encode()
        if not (run := controller.run):
            raise InputError(controller.error_message)
        last_round, buffer = min(request.round, run.context.scenario.rounds), io.BytesIO()
        while run.run_until(last_round) < last_round:
            pass
        write_table(getattr(run.collect_results(last_round), name), buffer)
        return buffer.getvalue()

    def get_controller(self, session: Session, request: ViewRequest) -> RunController:
        """Return the controller of `session`, updated to the data set and settings of `request`.

        `request.data` is only looked up among the presets, and is never used as a path.
        """
        name = request.data or next(iter(self._presets))
        if not (
            preset := session.upload_preset if name == UPLOAD_NAME else self._presets.get(name)
        ):
            unknown_name_message = f"This server does not offer {name!r}. Choose a data set."
            raise InputError(NO_UPLOAD_MESSAGE if name == UPLOAD_NAME else unknown_name_message)
        controller = (
            session.controller
            if session.controller and session.controller.preset is preset
            else None
        )
        if not controller:
            session.replace_controller(controller := RunController(preset, self._backend))
        controller.apply_entries(request.settings)
        return controller

    def _build_preset_picker(self, session: Session, request: ViewRequest) -> FormField:
        """Return the field that selects the data set."""
        selected_name = request.data or next(iter(self._presets))
        names = dict.fromkeys(
            [*self._presets, *[UPLOAD_NAME] * bool(session.upload_preset), selected_name]
        )
        return FormField(Control("data", "Data set", "", "select", tuple(names)), selected_name)


def _render_content(controller: RunController, request: ViewRequest) -> ViewContent:
    """Render the view of `request`, which is reset to round 0 if it refers to another run."""
    if not controller.run:
        return ViewContent(0, [], [])
    if request.run not in ("", controller.run.name):
        request.round, request.agent = 0, request.agent * request.agent.isdecimal()
        if int(request.agent[:12] or 0) >= controller.run.replicate.size:
            request.agent = ""
    try:
        return VIEWS[request.view](ViewContext(controller.preset, controller.run, request))
    except InputError as error:  # A failed step leaves the regimes at different rounds.
        controller.abort_run(error)
        return ViewContent(0, [], [])
