"""The schema of a page's requests."""

from typing import Literal

from pydantic import BaseModel, Field

from fairveil.dashboard.controls import Entries

ViewName = Literal["rounds", "answer", "population", "scores", "beliefs", "agent", "audit"]
UPLOAD_NAME = "(upload)"  # The value of `ViewRequest.data` that selects the uploaded table.


class ViewRequest(BaseModel):
    """The complete view state of a page, which its URL also encodes.

    The server stores none of this state, so it can be restarted while a page is open.
    """

    data: str = ""
    settings: Entries = {}
    round: int = Field(default=0, ge=0)
    run: str = ""  # The name of the displayed run. A different run starts at round 0.
    view: ViewName = "rounds"
    regime: str = ""
    groups: list[str] = []
    colour: str = ""
    agent: str = ""
    pick_count: int = Field(default=0, ge=0)  # The number of clicks on "Pick a mover".
    constraint: str = ""
    width: int = 1000  # The chart's width in pixels.
