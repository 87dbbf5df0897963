"""Atomic writing of output directories, and CSV and JSON input and output."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import version
from itertools import count
from pathlib import Path
from platform import python_version
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute, csv
from pydantic_core import to_json

from fairveil.mechanisms.errors import InputError
from fairveil.scenarios.schema.fields import format_placeholder

PACKAGES = ("fairveil", "lightgbm", "mesa", "numba", "numpy", "pandas", "scikit-learn", "scipy")
STAGING_PREFIX, LOCK_FILE, LOCK_TIMEOUT_SECONDS = ".partial-", ".lock", 600
CSV_CHUNK_ROWS = 100_000
RECORD_FILES = {"run.json": "a run", "audit.json": "an audit", "study.json": "a study"}

# A table, text, a JSON object, a function that writes to a path, or None to delete the file.
type FileContent = pd.DataFrame | str | Mapping[str, Any] | Callable[[Path], Any] | None


@cache
def get_versions() -> dict[str, str]:
    """Return the versions of Python and of `PACKAGES`."""
    return {"python": python_version()} | {name: version(name) for name in PACKAGES}


def to_json_compatible(value: Any) -> Any:
    """Return `value` as it would be read back from JSON.

    NaN and infinity become strings: JSON has neither, and a threshold can be infinite.
    """
    return json.loads(to_json(value, inf_nan_mode="strings", fallback=_to_builtin))


def _to_builtin(value: Any) -> Any:
    """Convert a NumPy `value` to built-in types, and any other object to its name."""
    return value.tolist() if hasattr(value, "tolist") else format_placeholder(value)


def find_free_directory(parent: Path, name: str) -> Path:
    """Return the first of `name`, `name-2`, `name-3`, ... that does not exist in `parent`."""
    names = (name if number == 1 else f"{name}-{number}" for number in count(1))
    return next(parent / name for name in names if not os.path.lexists(parent / name))


def create_free_directory(parent: Path, name: str) -> Path:
    """Create the first free directory atomically, so that concurrent jobs get different ones."""
    parent.mkdir(parents=True, exist_ok=True)
    while True:
        with suppress(FileExistsError):
            (directory := find_free_directory(parent, name)).mkdir()
            return directory


def check_output_directory(
    output_directory: Path, file_names: Collection[str], overwrite: bool
) -> None:
    """Raise `InputError` unless `file_names` can be written to `output_directory`.

    Existing files are replaced only if `overwrite` is set, and never by another kind of result.
    """
    existing_ancestor = next(
        path for path in (output_directory, *output_directory.absolute().parents) if path.exists()
    )
    if not existing_ancestor.is_dir() or not os.access(existing_ancestor, os.W_OK):
        raise InputError(
            f"Cannot write to {output_directory}: {existing_ancestor} is not a writable folder."
        )
    for record_file, kind in RECORD_FILES.items():
        if record_file not in file_names and (output_directory / record_file).exists():
            raise InputError(
                f"{output_directory} holds {kind}, which only another can replace.",
                hint="Choose another folder.",
            )
    if not overwrite and (
        existing_files := [name for name in file_names if (output_directory / name).exists()]
    ):
        raise InputError(
            f"{output_directory} already holds {existing_files[0]}.",
            hint="Choose another folder, or ask to replace it with --overwrite (in Python, "
            "overwrite=True).",
        )


def write_directory(
    output_directory: Path, files: Mapping[str, FileContent], overwrite: bool
) -> None:
    """Write all of `files` to `output_directory`, or none of them.

    The last entry must be the record. An entry whose content is None deletes that file.
    """
    check_output_directory(output_directory, files, overwrite)
    output_directory.mkdir(parents=True, exist_ok=True)
    with _open_staging_directory(output_directory) as staging_directory:
        staged_paths = {
            name: Path(staging_directory, name) for name in files if files[name] is not None
        }
        with ThreadPoolExecutor() as pool:  # most of the writing releases the GIL
            list(pool.map(_write_file, map(files.get, staged_paths), staged_paths.values()))
        check_output_directory(output_directory, files, overwrite)
        try:
            _move_staged_files(Path(staging_directory), output_directory, files)
        # Finish the move, since a partial one leaves neither result complete.
        except KeyboardInterrupt:
            _move_staged_files(Path(staging_directory), output_directory, files)
            raise


@contextmanager
def _open_staging_directory(output_directory: Path) -> Iterator[str]:
    """Lock `output_directory` against other writers, and yield a temporary directory in it.

    While the lock is held, any other staging directory belongs to a process that was killed.
    """
    from filelock import SoftFileLock  # lazy import: only jobs that write need it

    with SoftFileLock(output_directory / LOCK_FILE, timeout=LOCK_TIMEOUT_SECONDS):
        for stale_directory in output_directory.glob(f"{STAGING_PREFIX}*"):
            shutil.rmtree(stale_directory, ignore_errors=True)
        with tempfile.TemporaryDirectory(
            prefix=STAGING_PREFIX, dir=output_directory
        ) as staging_directory:
            yield staging_directory


def _move_staged_files(
    staging_directory: Path, output_directory: Path, files: Mapping[str, FileContent]
) -> None:
    """Move `files` from `staging_directory` to `output_directory`. It is safe to repeat.

    The old record is deleted first and the new one is moved last, so a mixture of two results
    never loads.
    """
    if (staging_directory / (record_file := [*files][-1])).exists():
        (output_directory / record_file).unlink(missing_ok=True)
    for name, content in files.items():
        if content is None:
            (output_directory / name).unlink(missing_ok=True)
        elif (staging_directory / name).exists():
            (staging_directory / name).replace(output_directory / name)


def _write_file(content: FileContent, path: Path) -> None:
    """Write `content` to `path` in the format that its type implies, and sync it to disk."""
    if isinstance(content, pd.DataFrame):
        with path.open("wb") as file:
            write_table(content, file)
    elif isinstance(content, str):
        path.write_text(content, "utf-8")
    elif isinstance(content, Mapping):
        path.write_bytes(to_json(content, indent=2) + b"\n")
    elif content:
        content(path)
    with path.open("rb+") as file:
        os.fsync(file)


def write_table(table: pd.DataFrame, file: BinaryIO) -> None:
    """Write `table` to `file` as `to_csv` would.

    This is ten times as fast, since each distinct value is formatted only once.
    """
    file.write((",".join(map(_quote_cell, table.columns)) + "\n").encode())
    for start in range(0, len(table), CSV_CHUNK_ROWS):
        columns = [
            _format_column(column)
            for _, column in table.iloc[start : start + CSV_CHUNK_ROWS].items()
        ]
        lines = compute.binary_join_element_wise(*columns, ",")
        chunk = compute.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")
        file.writelines([chunk[0].as_buffer(), b"\n"])


def _format_column(column: pd.Series) -> Any:
    """Return the CSV cells of `column` as an Arrow string array."""
    codes, values = pd.factorize(column)  # a missing value has the code -1
    if not pd.api.types.is_numeric_dtype(column):
        formatted = pa.array([_quote_cell(_escape_formula(text)) for text in values], "string")
    elif column.dtype == "f8":  # adding 0 turns -0.0 into 0.0, with which it shares a code
        formatted = _format_floats(values.to_numpy() + 0)
    else:  # converting a float32 to a Python float would add spurious digits
        numbers = values.to_numpy() + 0 if column.dtype == "f4" else values.tolist()
        formatted = pa.array(map(str, numbers), "string")
    return pa.concat_arrays([formatted, pa.array(["NaN"])]).take(codes % (len(values) + 1))


def _format_floats(numbers: NDArray[np.float64]) -> Any:
    """Return the `repr` of each of `numbers`, as an Arrow string array.

    Arrow's cast is faster, and differs from `repr` only for integral values and where either uses
    an exponent.
    """
    magnitudes = np.abs(numbers)
    requires_repr = (magnitudes < 1e-4) | (magnitudes >= 1e9) | (magnitudes == np.floor(magnitudes))
    reprs = pa.array(map(repr, numbers[requires_repr].tolist()), "string")
    return compute.replace_with_mask(pa.array(numbers).cast("string"), requires_repr, reprs)


def _quote_cell(text: str) -> str:
    """Quote `text` for CSV if it contains a quote, a comma or a line break."""
    return '"' + text.replace('"', '""') + '"' if re.search(r'[",\r\n]', text) else text


def read_record(path: Path, latest_version: int) -> dict[str, Any]:
    """Read the JSON record at `path`, and reject a format later than `latest_version`."""
    record = json.loads(path.read_bytes())
    check_version(record, latest_version, path.parent)
    return record


def check_version(record: dict[str, Any], latest_version: int, path: Path) -> None:
    """Raise `InputError` if `record`, read from `path`, is later than `latest_version`."""
    if record["format_version"] > latest_version:
        raise InputError(f"{path} was written by a later fairveil.", hint="Upgrade to open it.")


def read_table(path: Path, text_columns: Collection[str]) -> pd.DataFrame:
    """Read the CSV file at `path`, with `text_columns` as strings without their formula escapes."""
    options = csv.ConvertOptions(column_types=dict.fromkeys(text_columns, "string"), null_values=[])
    table = csv.read_csv(path, convert_options=options).to_pandas()
    return table.assign(**{
        name: _map_unique_values(table[name], lambda cell: cell.removeprefix("'"))
        for name in text_columns
        if name in table
    })  # fmt: skip


@contextmanager
def translate_read_errors(path: Path, content_name: str) -> Iterator[None]:
    """Convert errors from reading `path` to an `InputError` that names `content_name`."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} does not hold a readable {content_name}: {error}") from None


def _map_unique_values(column: pd.Series, transform: Callable[[str], str]) -> pd.Series:
    """Apply `transform` to `column`, with one call for each distinct value."""
    return column.map({cell: transform(cell) for cell in column.dropna().unique()})


def _escape_formula(cell: str) -> str:
    """Prefix `cell` with an apostrophe if a spreadsheet could evaluate it as a formula."""
    return re.sub(r"^(?=[=+\-@'\t\r])", "'", cell)
