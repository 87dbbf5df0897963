"""SQLite store of a sweep's finished jobs, from which an interrupted sweep resumes."""

import hashlib
import io
import json
import sqlite3
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pydantic_core import to_json

from fairveil.simulation.execution.job_result import Arrays, Job, JobResult

MAX_PENDING_WRITES = 8  # a disk can stall for as long as several small jobs take


class JobStore:
    """The finished jobs of one plan. The file name has the plan's fingerprint.

    That fingerprint covers the version of fairveil, so no release reads the jobs of another.
    """

    def __init__(self, directory: Path, fingerprint: str) -> None:
        self.path = directory / f".unfinished-{fingerprint[:32]}.sqlite"
        self._digest_path = self.path.with_suffix(".written")

    @contextmanager
    def open_database(self) -> Iterator[dict[Job, JobResult]]:
        """Yield the stored results. If that mapping is empty at the exit, delete the file."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._database = sqlite3.connect(
                self.path, timeout=60, isolation_level=None, check_same_thread=False
            )
            try:
                self._database.executescript(
                    "pragma journal_mode = wal; pragma synchronous = normal;"
                    "create table if not exists jobs (cell, replicate, facts, rounds, groups, "
                    "agents, resample_facts, resample_rounds, resample_groups, primary key (cell, "
                    "replicate))"
                )
                rows = self._database.execute("select * from jobs")
                results = {
                    (cell, replicate): _deserialize_result(*blobs)
                    for cell, replicate, *blobs in rows
                }
                with ThreadPoolExecutor(1) as self._writer:
                    self._pending_writes = deque[Future[Any]]()
                    yield results
                    self._wait_for_writes(0)
            finally:
                self._database.close()
            if not results:  # every job failed, so there is nothing to resume
                self.path.unlink(missing_ok=True)
        except sqlite3.Error as error:
            raise OSError(f"{self.path}: {error}") from None

    def add_result(self, job: Job, result: JobResult) -> None:
        """Store `result` on a background thread. A later call, or the exit, raises any error."""
        agents = None if result.agents is None else result.agents.to_parquet()
        resample = _serialize_result(result.resample) if result.resample else (None,) * 3
        row = *job, *_serialize_result(result), agents, *resample
        self._wait_for_writes(MAX_PENDING_WRITES)
        insert = "insert or replace into jobs values (?, ?, ?, ?, ?, ?, ?, ?, ?)"
        self._pending_writes.append(self._writer.submit(self._database.execute, insert, row))

    def delete_files(self) -> None:
        """Delete this plan's saved jobs. Those of other plans in the directory can still resume."""
        for path in self.path.parent.glob(f"{self.path.stem}.*"):
            path.unlink(missing_ok=True)

    def mark_written(self, record_path: Path) -> None:
        """Save the digest of `record_path`, which this plan wrote without its failed cells."""
        self._digest_path.write_text(_hash_file(record_path))

    def has_written(self, record_path: Path) -> bool:
        """Return whether `record_path` is still the file that was passed to `mark_written`."""
        return (
            self._digest_path.exists()
            and record_path.exists()
            and self._digest_path.read_text() == _hash_file(record_path)
        )

    def _wait_for_writes(self, max_pending: int) -> None:
        """Block until at most `max_pending` writes remain, and raise the error of any write."""
        writes = self._pending_writes
        while writes and (writes[0].done() or len(writes) > max_pending):
            writes.popleft().result()


def _hash_file(path: Path) -> str:
    """Return the SHA-256 digest of the file at `path`."""
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _serialize_result(result: JobResult) -> tuple[bytes, bytes, bytes]:
    """Return the `facts`, `rounds` and `groups` columns for `result`."""
    return to_json(result.facts), _pack_arrays(result.rounds), _pack_arrays(result.groups)


def _deserialize_result(
    facts: bytes, rounds: bytes, groups: bytes, agents: bytes | None = None, *resample: Any
) -> JobResult:
    """Rebuild a result from the columns of its row."""
    return JobResult(
        _unpack_arrays(rounds),
        _unpack_arrays(groups),
        json.loads(facts),
        pd.read_parquet(io.BytesIO(agents)) if agents else None,
        _deserialize_result(*resample) if any(resample) else None,
    )


def _pack_arrays(arrays: Arrays) -> bytes:
    """Return a JSON line with each array's name, dtype and shape, followed by their bytes."""
    header = [(name, array.dtype.str, array.shape) for name, array in arrays.items()]
    return b"".join([to_json(header), b"\n", *(array.tobytes() for array in arrays.values())])


def _unpack_arrays(blob: bytes) -> Arrays:
    """Return read-only views of the arrays that `_pack_arrays` wrote to `blob`."""
    header, _, data = blob.partition(b"\n")
    record = np.frombuffer(data, [tuple(field) for field in json.loads(header)])
    return {name: record[name][0] for name in record.dtype.names or ()}
