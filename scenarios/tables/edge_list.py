"""Reading of a user's edge list, with its endpoints resolved to a table's rows."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fairveil.mechanisms.errors import InputError, format_list
from fairveil.mechanisms.typing import Indexes
from fairveil.scenarios.names import casefold_name, resolve_name
from fairveil.scenarios.schema.data_source import NO_PERSON_COLUMN, DataSourceSettings
from fairveil.scenarios.schema.network import EDGES_KEY, InMemoryEdges, NetworkSettings
from fairveil.scenarios.tables.header import MissingHeaderError
from fairveil.scenarios.tables.io import read_raw_table
from fairveil.scenarios.tables.raw_table import RawTable

ENDPOINT_NAMES = (("source", "target"), ("from", "to"))
HEADER_HINT = "Head its two columns 'source' and 'target'."


@dataclass(frozen=True, eq=False)
class EdgeList:
    """The edges of a network whose nodes are a table's persons or rows."""

    # (edges, 2), sorted and unique. The first node receives information from the second.
    pairs: Indexes
    nodes: Indexes  # the node of each data row
    directed: bool

    @property
    def fingerprint(self) -> str:
        """The SHA-256 digest of `pairs` and `nodes`."""
        return hashlib.sha256(self.pairs.tobytes() + self.nodes.tobytes()).hexdigest()


def read_edges(
    settings: NetworkSettings,
    source: DataSourceSettings,
    raw_table: RawTable,
    inferred_person: str | None,
) -> EdgeList:
    """Read the edges of `settings` for the rows of `raw_table`, without loops or duplicates.

    `inferred_person` is the detected person column, which applies if `source` names none. An
    undirected edge is stored in both directions.
    """
    explicit_person = source.person if casefold_name(source.person) != NO_PERSON_COLUMN else None
    person, cells = explicit_person or inferred_person, raw_table.cells
    if settings.over != "row" and not person:
        raise InputError(
            "say what the edges join.",
            key="agents.network.over",
            hint="Name the column that holds those values as population.person, or set this to "
            "'row' for data rows counted from 0.",
        )
    if settings.over == "row":
        nodes, node_names, column_name = (
            np.arange(len(cells)),
            pd.RangeIndex(len(cells)).astype(str),
            "row",
        )
    else:
        column_name = resolve_name(person, cells.columns, "population.person", "column")
        nodes, node_names = pd.factorize(_normalise_node_names(cells[column_name]))
    endpoints = _read_endpoints(settings, source, node_names)
    endpoint_names = np.column_stack(
        [_normalise_node_names(column) for _, column in endpoints.items()]
    )
    is_non_blank = (endpoint_names != "").any(axis=1)
    pairs = pd.Index(node_names).get_indexer(endpoint_names[is_non_blank].ravel()).reshape(-1, 2)
    if (is_unknown := (pairs < 0) | (endpoint_names[is_non_blank] == "")).any():
        expected = (
            f"a data row from 0 to {len(cells) - 1:,}"
            if settings.over == "row"
            else f"in column {column_name!r}"
        )
        raise InputError(
            f"{is_unknown.any(axis=1).sum():,} of {len(pairs):,} edges have an end that is not "
            f"{expected}, such as "
            f"{format_list(dict.fromkeys(endpoint_names[is_non_blank][is_unknown][:3]))}.",
            key=EDGES_KEY,
            hint="Correct or remove those edges.",
        )
    directed = (
        getattr(settings.edges, "directed", False)
        if settings.directed is None
        else settings.directed
    )
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    pairs = pairs if directed else np.vstack([pairs, pairs[:, ::-1]])
    edge_codes = np.unique(pairs[:, 0] * len(node_names) + pairs[:, 1])
    return EdgeList(np.column_stack(np.divmod(edge_codes, len(node_names))), nodes, directed)


def _normalise_node_names(cells: pd.Series) -> NDArray[np.object_]:
    """Return `cells` as case-folded strings, with "" for a missing value."""
    codes, values = pd.factorize(cells)
    return np.array([*map(casefold_name, values), ""], object)[codes]


def _read_endpoints(
    settings: NetworkSettings, source: DataSourceSettings, node_names: pd.Index
) -> pd.DataFrame:
    """Return the source and target columns of `settings.edges`.

    A file whose header consists of `node_names` has no header, and raises `InputError`.
    """
    edges = settings.edges
    if not isinstance(edges, Path | InMemoryEdges):
        raise InputError("they were given from Python.", key=EDGES_KEY, hint="Give them again.")
    frame = edges.frame if isinstance(edges, InMemoryEdges) else _read_edge_file(edges, source)
    column_names = {casefold_name(name): name for name in frame}
    for endpoint_names in ENDPOINT_NAMES:
        if set(endpoint_names) <= set(column_names):
            return frame[[column_names[name] for name in endpoint_names]]
    if len(frame.columns) != 2:
        raise InputError(
            f"it has the columns {format_list(map(str, frame))}.", key=EDGES_KEY, hint=HEADER_HINT
        )
    if isinstance(edges, Path) and set(column_names) <= set(node_names):
        raise InputError("its first line is an edge.", key=EDGES_KEY, hint=HEADER_HINT)
    return frame


def _read_edge_file(path: Path, source: DataSourceSettings) -> pd.DataFrame:
    """Return the cells of the edge file `path`. Any error but an encoding error has `EDGES_KEY`."""
    try:
        return read_raw_table(
            path, [name for pair in ENDPOINT_NAMES for name in pair], source.encoding
        ).cells
    except MissingHeaderError:
        raise InputError("its first line is an edge.", key=EDGES_KEY, hint=HEADER_HINT) from None
    except InputError as error:
        raise error.with_key(error.key if error.key.endswith("encoding") else EDGES_KEY) from None
