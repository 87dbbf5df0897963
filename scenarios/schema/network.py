"""The `agents.network` section: whose decisions each applicant observes."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pandas as pd
from pydantic import AfterValidator, Field, PlainSerializer, WithJsonSchema, model_validator

from fairveil.mechanisms.errors import InputError
from fairveil.scenarios.names import BOOLEAN_WORDS
from fairveil.scenarios.schema.compatibility import check_compatibility
from fairveil.scenarios.schema.fields import (
    CaseInsensitive,
    Integer,
    SettingsModel,
    Share,
    is_number,
)

EDGES_KEY = "agents.network.edges"
EDGES_PLACEHOLDER = "<edges>"  # Stored in place of in-memory edges, which may identify people.
MAX_NEIGHBOURS = 256


@dataclass(frozen=True)
class InMemoryEdges:
    """Edges that were passed as a graph, a DataFrame or a list of pairs."""

    frame: pd.DataFrame = field(compare=False, repr=False)
    directed: bool
    digest: str


def _parse_edges(value: Any) -> Any:
    """Return an absolute path, `InMemoryEdges`, or the placeholder from a stored scenario."""
    if isinstance(value, InMemoryEdges):
        return value
    if isinstance(value, str | os.PathLike):
        return value if value == EDGES_PLACEHOLDER else Path(value).expanduser().absolute()
    if isinstance(value, Mapping) and any(isinstance(key, tuple) for key in value):
        raise InputError("give the graph itself, not its `edges`.", key=EDGES_KEY)
    is_graph = hasattr(value, "is_directed")
    try:
        frame = pd.DataFrame(list(value.edges()) if is_graph else value)
    except ValueError, TypeError:
        raise ValueError(
            "Input should be a file, a list of pairs, a DataFrame or a graph"
        ) from None
    if not len(frame):
        frame = pd.DataFrame(columns=range(2))
    row_hashes = pd.util.hash_pandas_object(frame.astype(str), index=False).to_numpy().tobytes()
    return InMemoryEdges(
        frame, is_graph and value.is_directed(), hashlib.sha256(row_hashes).hexdigest()
    )


class NetworkSettings(SettingsModel):
    """The parameters of a generated network, or the edges of an observed one."""

    neighbours: Integer | None = Field(default=None, ge=0, le=MAX_NEIGHBOURS)
    homophily: Share | None = None
    trust: float = Field(default=1, ge=0, le=100)
    edges: (
        Annotated[
            Any,
            AfterValidator(_parse_edges),
            PlainSerializer(
                lambda edges: EDGES_PLACEHOLDER if isinstance(edges, InMemoryEdges) else str(edges)
            ),
            WithJsonSchema({"type": ["string", "array"]}),
        ]
        | None
    ) = None
    over: Annotated[Literal["person", "row"], CaseInsensitive] | None = None
    directed: bool | None = None

    @property
    def generator_parameters(self) -> tuple[int, float]:
        """The neighbours per agent, and the probability that each is drawn from the same group."""
        return (
            8 if self.neighbours is None else self.neighbours,
            0.9 if self.homophily is None else self.homophily,
        )

    @classmethod
    def expand_shorthand(cls, value: Any) -> Any:
        """Read a number as `neighbours`, and any other `value` but a boolean as `edges`."""
        if str(value).lower() in BOOLEAN_WORDS.keys() - {"0", "1"}:
            raise InputError(
                "give a number of neighbours, or a file of edges.", key="agents.network"
            )
        return {"neighbours" if is_number(value) else "edges": value}

    @model_validator(mode="after")
    def _check_network(self) -> Self:
        """Reject a mixture of the keys for generated and for observed networks."""
        check_compatibility("network", self)
        return self
