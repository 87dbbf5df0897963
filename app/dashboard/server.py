"""The dashboard's HTTP server."""

import contextlib
import ipaddress
import logging
import socket
import webbrowser
from pathlib import Path

from werkzeug.serving import make_server

from fairveil.agents.engine.backend import BackendName
from fairveil.dashboard.controller import ScenarioPreset
from fairveil.dashboard.renderer import PageRenderer
from fairveil.dashboard.routes import create_app
from fairveil.dashboard.run import InteractiveRun
from fairveil.dashboard.sessions import SessionStore
from fairveil.mechanisms.errors import InputError
from fairveil.scenarios.datasets import DATASETS
from fairveil.scenarios.loader import BUNDLED_SCENARIOS, load_scenario


def load_presets(scenario: str) -> dict[str, ScenarioPreset]:
    """Return presets by name: `scenario` first, then the bundled ones that need no download."""
    presets = {Path(scenario).name: ScenarioPreset(load_scenario(scenario))}
    for name, path in BUNDLED_SCENARIOS.items():
        remote = DATASETS[name].remote if name in DATASETS else None
        if name not in presets and (not remote or remote.find_local_file()):
            presets[name] = ScenarioPreset(load_scenario(path))
    return presets


def get_trusted_hosts(host: str, bound_address: str) -> list[str]:
    """Return the Host headers to accept on a loopback address, or [] on any other address.

    Without this check, any web page could reach the server by DNS rebinding.
    """
    if not ipaddress.ip_address(bound_address).is_loopback:
        return []
    return [_format_host(name) for name in ("localhost", "127.0.0.1", "::1", host, bound_address)]


def _format_host(host: str) -> str:
    """Return `host` as it appears in a URL: in lower case, with brackets for IPv6."""
    return f"[{host.lower()}]" if ":" in host else host.lower()


def serve_dashboard(
    scenario: str, host: str, port: int, open_browser: bool, backend: BackendName
) -> None:
    """Serve `scenario` at `host` and `port` until interrupted. Port 0 selects a free port."""
    presets, sessions = load_presets(scenario), SessionStore()
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}:{port}: {error.strerror}.", hint="Try --port."
        ) from None

    # Reject an invalid scenario now, and warm up the fits and the engine for the first request.
    InteractiveRun(next(iter(presets.values())).scenario_context, backend).close()

    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    trusted_hosts = get_trusted_hosts(host, listener.getsockname()[0])
    app = create_app(PageRenderer(presets, backend), sessions, trusted_hosts)
    server = make_server(host, port, app, threaded=True, fd=listener.fileno())
    server.service_actions = sessions.evict_expired
    url = f"http://{_format_host(host)}:{listener.getsockname()[1]}/"
    print(f"fairveil is at {url} (Ctrl-C stops it)", flush=True)
    if not trusted_hosts:
        print("There is no login: anyone who can reach this address can see the data.", flush=True)
    if open_browser:
        webbrowser.open(url)
    with listener, contextlib.suppress(KeyboardInterrupt):
        server.serve_forever()
