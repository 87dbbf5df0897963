"""The Host headers that the dashboard accepts on each kind of address."""

import pytest

from fairveil.dashboard.routes import create_app
from fairveil.dashboard.server import get_trusted_hosts
from fairveil.dashboard.sessions import SessionStore


def get_status(host, bound_address, header):
    """Return the status of a GET with the Host `header`, without opening a socket."""
    app = create_app(None, SessionStore(), get_trusted_hosts(host, bound_address))
    return app.test_client().get("/", headers={"Host": header}).status_code


@pytest.mark.parametrize(
    ("host", "bound_address", "header"),
    [
        ("::1", "::1", "[::1]:8521"),
        ("0:0:0:0:0:0:0:1", "::1", "[::1]"),
        ("127.0.0.2", "127.0.0.2", "127.0.0.2:8521"),
        ("LOCALHOST", "127.0.0.1", "localhost:8521"),
    ],
)
def test_loopback_server_rejects_untrusted_hosts(host, bound_address, header):
    assert get_status(host, bound_address, header) == 200
    for untrusted_header in ("elsewhere.example:8521", "localhost.example", "[::2]:8521"):
        assert get_status(host, bound_address, untrusted_header) == 400


def test_non_loopback_server_accepts_any_host():
    assert get_status("0.0.0.0", "0.0.0.0", "analysis.example") == 200
