"""The Flask application. Only the page and its static files accept GET requests."""

import re
from collections.abc import Collection
from importlib.resources import files
from pathlib import Path
from typing import Any

from flask import Flask, abort, jsonify, request, send_file
from pydantic import TypeAdapter, ValidationError
from werkzeug.exceptions import HTTPException

from fairveil.dashboard import uploads
from fairveil.dashboard.controls import Entries
from fairveil.dashboard.renderer import TEMPLATES, VIEWS, PageRenderer
from fairveil.dashboard.sessions import SessionStore
from fairveil.dashboard.view_request import ViewRequest
from fairveil.mechanisms.errors import InputError
from fairveil.reporting.html import SCRIPT, STYLE_SHEET

# With this policy, the browser blocks requests to any other origin.
CONTENT_SECURITY_POLICY = (
    "default-src 'self' data: blob:; style-src 'self' 'unsafe-inline'; frame-ancestors 'none'"
)
DOWNLOADS = "scenario.yaml", "rounds.csv", "groups.csv"
DASHBOARD_FILES = (
    Path(__file__).with_name(name) for name in ("dashboard.css", "dashboard.js", "parts.js")
)
PLOTLY_PATH = Path(str(files("plotly")), "package_data", "plotly.min.js")
STATIC_FILES = {path.name: path for path in (*DASHBOARD_FILES, STYLE_SHEET, SCRIPT, PLOTLY_PATH)}
INTERNAL_ERROR_MESSAGE = (
    "fairveil met a fault of its own, which the server has printed. Try another setting."
)


def create_app(
    renderer: PageRenderer, sessions: SessionStore, trusted_hosts: Collection[str]
) -> Flask:
    """Return the application. Unless `trusted_hosts` is empty, it rejects any other Host header."""
    app = Flask(__name__, static_folder=None)
    app.config["MAX_CONTENT_LENGTH"] = uploads.MAX_BYTES

    @app.before_request
    def check_host() -> None:
        """Reject an untrusted Host header. Flask's `TRUSTED_HOSTS` cannot match IPv6 addresses."""
        if trusted_hosts and re.sub(r":\d+$", "", request.host.lower()) not in trusted_hosts:
            abort(400, "The Host header does not name this machine.")

    @app.get("/")
    def get_page() -> str:
        """Return the page without its fragments, which it then requests from `/render`."""
        limits = {"max_bytes": uploads.MAX_BYTES, "too_large_message": uploads.TOO_LARGE_MESSAGE}
        return TEMPLATES.get_template("page.html.jinja").render(
            views=VIEWS, downloads=DOWNLOADS, **limits
        )

    @app.get("/files/<name>")
    def get_file(name: str) -> Any:
        """Return the static file `name`."""
        return send_file(STATIC_FILES.get(name) or abort(404))

    @app.post("/heartbeat")
    def handle_heartbeat() -> str:
        """Keep the tab's session from expiring."""
        sessions.touch_session(_get_tab_id())
        return ""

    @app.post("/render")
    def render_view() -> Any:
        """Return the response to the `ViewRequest` in the body."""
        with sessions.lock_session(_get_tab_id()) as session:
            return renderer.render_view(session, ViewRequest.model_validate_json(request.data))

    @app.post("/download/<name>")
    def get_download(name: str) -> Any:
        """Return the file `name` for the `ViewRequest` in the body."""
        if name not in DOWNLOADS:
            abort(404)
        view_request = ViewRequest.model_validate_json(request.data)
        with sessions.lock_session(_get_tab_id()) as session:
            content = renderer.build_download(session, view_request, Path(name).stem)
        return content, {"Content-Type": "application/octet-stream"}

    @app.post("/table/<any(upload, enter, use, edit, cancel):action>")
    def update_upload(action: str) -> Any:
        """Apply `action` to the upload form, and return whether the form is now closed."""
        with sessions.lock_session(_get_tab_id()) as session:
            if action == "upload":
                session.upload_form = uploads.UploadForm(request.args["name"], request.data)
            elif action in ("edit", "cancel"):
                session.upload_form = (
                    session.submitted_form.copy_form()
                    if action == "edit" and session.submitted_form
                    else None
                )
            elif not session.upload_form:
                raise InputError("The server no longer has that file. Upload it again.")
            elif action == "enter":
                session.upload_form.apply_entries(TypeAdapter(Entries).validate_json(request.data))
            elif preset := session.upload_form.build_preset():
                session.upload_preset, session.submitted_form, session.upload_form = (
                    preset,
                    session.upload_form,
                    None,
                )
            return jsonify(session.upload_form is None)

    @app.errorhandler(InputError)
    @app.errorhandler(ValidationError)
    @app.errorhandler(HTTPException)
    def handle_error(error: Exception) -> Any:
        """Return `error` as plain text. The details of an internal error are only logged."""
        status_code = getattr(error, "code", 400)
        return (
            INTERNAL_ERROR_MESSAGE if status_code == 500 else str(error),
            status_code,
            {"Content-Type": "text/plain; charset=utf-8"},
        )

    @app.after_request
    def add_security_policy(response: Any) -> Any:
        """Add the Content-Security-Policy header to `response`."""
        response.headers["Content-Security-Policy"] = CONTENT_SECURITY_POLICY
        return response

    return app


def _get_tab_id() -> str:
    """Return the X-Tab header. Browsers do not let other origins send it, which prevents CSRF."""
    return request.headers.get("X-Tab") or abort(400)
