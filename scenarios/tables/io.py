"""Reading of table files, in the format that the file's suffix indicates."""

import bz2
import gzip
import io
import lzma
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa

from fairveil.mechanisms.errors import InputError, format_list
from fairveil.mechanisms.runtime import memory
from fairveil.scenarios.names import casefold_name, normalise_text, resolve_name
from fairveil.scenarios.tables.delimited import parse_delimited
from fairveil.scenarios.tables.header import HeaderDetector
from fairveil.scenarios.tables.raw_table import RawTable
from fairveil.scenarios.tables.typed_formats import TYPED_READERS, TypedReader

MEMORY_PER_BYTE = 8  # peak bytes of memory per byte of a file being read
# A run's memory, in bytes, depends on the number of rows and features rather than the file's size.
MEMORY_PER_ROW, MEMORY_PER_FEATURE = 700, 125
READ_ERRORS = (
    OSError, EOFError, ValueError, RuntimeError, StopIteration, struct.error, lzma.LZMAError,
    zlib.error, zipfile.BadZipFile, pa.ArrowException,
)  # fmt: skip


TEXT_SUFFIXES = (
    "",
    ".csv",
    ".tsv",
    ".psv",
    ".tab",
    ".txt",
    ".text",
    ".dat",
    ".data",
    ".train",
    ".test",
)
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
# The magic numbers of binary formats, each with the format's name and the suffix that it needs.
SIGNATURES = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. End its name in .csv.zip or .xlsx",
    b"\x1f\x8b": "a gzip archive. Add .gz to its name",
    b"BZh91AY": "a bzip2 archive. Add .bz2 to its name",
    b"\xfd7zXZ": "an xz archive. Add .xz to its name",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. End its name in .xls",
    b"PAR1\x15": "a Parquet file. End its name in .parquet",
}


class Dialect(NamedTuple):
    """The parser options that vary by release. A saved model's table needs those of its format."""

    typed_readers: Mapping[str, TypedReader] = TYPED_READERS
    allows_space_before_quote: bool = True


DEFAULT_DIALECT = Dialect()


def read_raw_table(
    path: Path,
    expected_names: Iterable[str] = (),
    encoding: str = "utf-8-sig",
    sheet_name: str | None = None,
    column_names: Iterable[str] = (),
    content: bytes | None = None,
    max_bytes: int | None = None,
    dialect: Dialect = DEFAULT_DIALECT,
) -> RawTable:
    """Read the table file `path`, which may be compressed.

    `expected_names` are some of its columns, which help to locate the header. `column_names` are
    all of them, for a file without a header. `sheet_name` selects a workbook's sheet. If `content`
    is given, `path` only supplies the file name and is never opened. The decompressed size is
    limited to `max_bytes`, or by default to what fits in free memory.
    """
    header_detector = HeaderDetector(
        frozenset(map(casefold_name, expected_names)), tuple(column_names)
    )
    size_limit = max_bytes or memory.get_free_bytes() // MEMORY_PER_BYTE
    try:
        with (
            path.expanduser().open("rb") if content is None else io.BytesIO(content) as source_file
        ):
            file, file_name = _decompress_file(source_file, path.name, size_limit)
            suffix = Path(file_name).suffix.lower()
            if suffix not in (*TEXT_SUFFIXES, *WORKBOOK_SUFFIXES, *dialect.typed_readers):
                raise InputError(
                    f"{file_name} ends in {suffix}, a kind of file that is not read.",
                    key="population.file",
                    hint="Save it as CSV, Parquet, Excel, Stata, SAS, SPSS or ARFF. If it is CSV "
                    "already, end its name in .csv.",
                )
            check_action_count(_estimate_size(file, suffix), size_limit, file_name)
            file.seek(0)
            if suffix in WORKBOOK_SUFFIXES:
                return _read_workbook(file, file_name, header_detector, sheet_name)
            if suffix in dialect.typed_readers:
                if header_detector.column_names:
                    raise InputError(
                        f"{file_name} names its own.",
                        key="population.columns",
                        hint="Leave it out.",
                    )
                return dialect.typed_readers[suffix](file, encoding)
            text = file.read()
            for signature, description in SIGNATURES.items():
                if text.startswith(signature):
                    raise InputError(
                        f"{file_name} is not text, but {description}.", key="population.file"
                    )
            utf8 = (text.decode(encoding) + "\n").encode()
            del text
    except InputError:
        raise
    except UnicodeError:
        raise InputError(
            f"{path.name} is not {encoding.removesuffix('-sig')} text.",
            key="population.encoding",
            hint="Save it as UTF-8, or name its encoding, such as cp1252 or utf-16.",
        ) from None
    except LookupError:
        raise InputError(
            f"{encoding!r} is unknown.", key="population.encoding", hint="Try cp1252."
        ) from None
    except READ_ERRORS as error:
        reason = getattr(error, "strerror", None) or str(error).rstrip(".") or "it ends too soon"
        raise InputError(f"cannot read {path}: {reason}.", key="population.file") from None
    return parse_delimited(utf8, file_name, header_detector, dialect.allows_space_before_quote)


def check_memory(row_count: int, feature_count: int) -> None:
    """Raise `InputError` if `row_count` rows of `feature_count` features exceed free memory."""
    bytes_per_row = MEMORY_PER_ROW + MEMORY_PER_FEATURE * feature_count
    if row_count * bytes_per_row > (free_bytes := memory.get_free_bytes()):
        raise InputError(
            f"{row_count:,} rows of {feature_count} features "
            f"{memory.describe_shortage(row_count * bytes_per_row, free_bytes)}.",
            key="population",
            hint=f"Use at most {memory.estimate_max_count(free_bytes, bytes_per_row):,} rows, "
            "or fewer "
            "features.",
        )


def _decompress_file(file: Any, file_name: str, max_bytes: int) -> tuple[Any, str]:
    """Return the decompressed `file` and its name, or both unchanged if it is not compressed."""
    suffix, inner_name = Path(file_name).suffix.lower(), Path(file_name).stem
    if suffix == ".zip":
        archive = zipfile.ZipFile(file)
        # Skip directories, and the hidden files that macOS adds.
        members = [
            member
            for member in archive.namelist()
            if member[-1] != "/" and Path(member).name[:1] != "."
        ]
        if len(members) != 1:
            raise InputError(
                f"{file_name} holds {format_list(members) or 'no file'}.",
                key="population.file",
                hint="Unpack it, and give the one table.",
            )
        stream, inner_name = archive.open(members[0]), members[0]
    elif suffix in DECOMPRESSORS:
        stream = DECOMPRESSORS[suffix](file)
    else:
        return file, file_name
    buffer = io.BytesIO()
    while chunk := stream.read(2**24):
        buffer.write(chunk)
        check_action_count(buffer.tell(), max_bytes, file_name)
    buffer.seek(0)
    return buffer, inner_name


def _estimate_size(file: Any, suffix: str) -> int:
    """Return the approximate uncompressed size of `file`, in bytes."""
    if suffix == ".parquet":
        from pyarrow import parquet

        metadata = parquet.read_metadata(file)
        return 8 * metadata.num_rows * metadata.num_columns
    if suffix in WORKBOOK_SUFFIXES and zipfile.is_zipfile(file):
        return sum(member.file_size for member in zipfile.ZipFile(file).infolist())
    return file.seek(0, io.SEEK_END)


def check_action_count(size: int, max_bytes: int, file_name: str) -> None:
    """Raise `InputError` if `size` exceeds `max_bytes`."""
    if size > max_bytes:
        raise InputError(
            f"{file_name} holds over {max_bytes / 1000000.0:,.0f} MB once unpacked, which is too "
            "much to read here.",
            key="population.file",
            hint="Use a sample of its rows.",
        )


def _read_workbook(
    file: Any, file_name: str, header_detector: HeaderDetector, sheet_name: str | None
) -> RawTable:
    """Read the sheet `sheet_name` of a workbook, or else the one with most expected columns."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        workbook = CalamineWorkbook.from_filelike(file)
        titles = (
            [resolve_name(sheet_name, workbook.sheet_names, "population.sheet", "sheet")]
            if sheet_name
            else None
        )
        grids = {
            title: workbook.get_sheet_by_name(title, load_merged_cells=False).to_python()
            for title in titles or workbook.sheet_names
        }
    except CalamineError as error:
        raise InputError(f"cannot read {file_name}: {error}.", key="population.file") from None
    headers = {
        title: header_detector.find_header(
            (index, index + 1, row) for index, row in enumerate(grid)
        )
        for title, grid in grids.items()
    }
    match_counts = {
        title: candidate.fit_score[0] for title, candidate in headers.items() if candidate.names
    }
    best_titles = [
        title for title in match_counts if match_counts[title] == max(match_counts.values())
    ]
    if not best_titles:
        raise InputError(
            f"{file_name} has no sheet with a header of columns.", key="population.file"
        )
    if len(best_titles) > 1:
        raise InputError(
            f"{file_name} has the sheets {format_list(best_titles)}.",
            key="population.sheet",
            hint="Name one.",
        )
    candidate = headers[best_titles[0]]
    rows = grids[best_titles[0]][candidate.start :]
    cells = pd.DataFrame(rows, columns=range(len(candidate.names)), dtype=object)
    cells = cells.mask(cells == "").infer_objects()
    # A workbook stores the integer 3 as the float 3.0.
    for column_index in cells.columns[cells.dtypes == "object"]:
        cells[column_index] = cells[column_index].map(normalise_text, na_action="ignore")
    return header_detector.build_raw_table(cells, candidate)
