"""Server-side state of the open browser tabs."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from threading import Lock

from fairveil.dashboard.controller import RunController, ScenarioPreset
from fairveil.dashboard.uploads import UploadForm

# Browsers throttle a background tab's heartbeat to about one a minute.
SESSION_TIMEOUT_SECONDS = 300
MAX_SESSIONS = 16


@dataclass
class Session:
    """The server-side state of one tab."""

    controller: RunController | None = None
    upload_form: UploadForm | None = None  # The form that is being edited.
    submitted_form: UploadForm | None = None  # The form that was last submitted.
    upload_preset: ScenarioPreset | None = None  # The result of `submitted_form`.
    last_access_time: float = 0.0
    lock: Lock = field(default_factory=Lock)

    def replace_controller(self, controller: RunController | None) -> None:
        """Close the current controller, if any, and store `controller`."""
        if self.controller:
            self.controller.close()
        self.controller = controller


class SessionStore:
    """A thread-safe store of sessions by tab ID, which evicts inactive ones."""

    def __init__(self) -> None:
        self._sessions: dict[str, Session] = {}
        self._lock = Lock()

    def __len__(self) -> int:
        return len(self._sessions)

    def touch_session(self, tab_id: str) -> Session:
        """Return the session of `tab_id`, created if necessary, and update its access time."""
        with self._lock:
            session = self._sessions.setdefault(str(tab_id), Session())
            session.last_access_time = time.monotonic()
        self.evict_expired()
        return session

    @contextmanager
    def lock_session(self, tab_id: str) -> Iterator[Session]:
        """Yield the session of `tab_id` while holding its lock."""
        session = self.touch_session(tab_id)
        with session.lock:
            yield session

    def evict_expired(self) -> None:
        """Close the unlocked sessions that timed out or are not among the last `MAX_SESSIONS`."""
        with self._lock:
            latest_first = sorted(
                self._sessions.items(), key=lambda item: -item[1].last_access_time
            )
            for index, (tab_id, session) in enumerate(latest_first):
                is_expired = (
                    index >= MAX_SESSIONS
                    or time.monotonic() - session.last_access_time > SESSION_TIMEOUT_SECONDS
                )
                if is_expired and session.lock.acquire(blocking=False):
                    self._sessions.pop(tab_id).replace_controller(None)
                    session.lock.release()
