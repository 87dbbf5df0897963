"""Parser for CSV and other delimited text."""

import contextlib
import csv
import io
import re
from collections.abc import Iterator

import pandas as pd
import pyarrow as pa
from pyarrow import csv as arrow_csv

from fairveil.mechanisms.errors import InputError
from fairveil.scenarios.tables.header import HeaderDetector
from fairveil.scenarios.tables.raw_table import RawTable

SEPARATORS = ",;\t|"


def parse_delimited(
    utf8: bytes, file_name: str, header_detector: HeaderDetector, allows_space_before_quote: bool
) -> RawTable:
    """Parse `utf8` into text columns, with the separator that gives the best header.

    `file_name` is used in error messages. With `allows_space_before_quote`, spaces around a quoted
    field are ignored.
    """
    if b"\0" in utf8:
        raise InputError(
            f"{file_name} holds null bytes. If it is text, try utf-16-le.",
            key="population.encoding",
        )
    prefix = utf8[:1_000_000].decode(errors="ignore")
    # Spaces are common within cells, so they count as a separator only if the columns are named.
    separators = SEPARATORS + " " * bool(header_detector.column_names)
    by_separator = {
        delimiter: header_detector.find_header(_iter_rows(prefix, delimiter))
        for delimiter in separators
    }
    separator, candidate = max(by_separator.items(), key=lambda pair: pair[1].fit_score)
    if not candidate.names:
        expected = (
            f"row of {len(header_detector.column_names)}"
            if header_detector.column_names
            else "header with"
        )
        raise InputError(
            f"{file_name} has no {expected} columns separated by commas, semicolons, tabs or bars. "
            "Single spaces will do only if population.columns names all the columns.",
            key=f"population.{('columns' if header_detector.column_names else 'file')}",
        )
    offset = max(len(prefix[: candidate.start].encode()) - 1, 0)
    if allows_space_before_quote and separator != " " and b' "' in utf8:
        utf8 = utf8[:offset] + _strip_spaces_around_quotes(utf8[offset:], separator)
    body = pa.py_buffer(utf8)[offset:]
    column_names = [str(column) for column in range(len(candidate.names))]
    try:
        table = arrow_csv.read_csv(
            pa.BufferReader(body),
            arrow_csv.ReadOptions(column_names=column_names, use_threads=False),
            arrow_csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                invalid_row_handler=lambda row: "error" if row.text.strip(" \t,;|") else "skip",
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(column_names, pa.string())),
        )
    except pa.ArrowInvalid as error:
        _check_quotes(utf8, file_name, separator, len(column_names))
        # Omit the row's text, which may contain identifiers.
        reason = re.sub(r"(?s)(got \d+):.*", r"\1", str(error))
        raise InputError(
            f"a row of {file_name} does not match its header. Mend or remove it ({reason}).",
            key="population.file",
        ) from None
    buffers = (bytes(chunk.buffers()[2]) for column in table.columns for chunk in column.chunks)
    if b'"' in utf8 and any(b"\n" in text or b"\r" in text for text in buffers):
        _check_quotes(utf8, file_name, separator, len(column_names))
    cells = table.to_pandas(types_mapper={pa.string(): pd.StringDtype("pyarrow")}.get)
    return header_detector.build_raw_table(cells, candidate, separator)


def _strip_spaces_around_quotes(utf8: bytes, separator: str) -> bytes:
    """Remove the spaces around quoted fields, since Arrow has no `skipinitialspace` option."""
    boundary = f"[{re.escape(separator)}\r\n]"
    quoted_field = f'(?<={boundary}) *+("[^"]*+(?:""[^"]*+)*+") *+(?={boundary})'
    return re.sub(quoted_field.encode(), rb"\1", utf8)


def _iter_rows(text: str, separator: str) -> Iterator[tuple[int, int, list[str]]]:
    """Yield the start offset, end offset and cells of each row of `text`, split at `separator`."""
    stream, end = io.StringIO(text, newline=""), 0
    # With the wrong separator, a quote may never close.
    with contextlib.suppress(csv.Error):
        for row in csv.reader(stream, delimiter=separator, skipinitialspace=True):
            yield end, (end := stream.tell()), row


def _check_quotes(utf8: bytes, file_name: str, separator: str, column_count: int) -> None:
    """Raise `InputError` if an unbalanced quote in `utf8` merges several rows into one cell.

    A correctly quoted cell may span several lines.
    """
    stream = io.TextIOWrapper(io.BytesIO(utf8), "utf-8", newline="")
    reader, line_number = csv.reader(stream, delimiter=separator, strict=True), 1
    with contextlib.suppress(csv.Error):
        for row in reader:
            if reader.line_num > line_number and any(
                _has_embedded_rows(cell, separator, column_count) for cell in row
            ):
                break
            line_number = reader.line_num + 1
        else:
            return
    raise InputError(
        f'line {line_number:,} of {file_name} has a stray quote ("), which would swallow the rows '
        "after it.",
        key="population.file",
        hint="Remove it.",
    )


def _has_embedded_rows(cell: str, separator: str, column_count: int) -> bool:
    """Return whether `cell` ends in the same column of a later row, or is mostly full rows."""
    separator_counts = [line.count(separator) for line in cell.splitlines()]
    full_row_count = separator_counts.count(column_count - 1)
    return (
        column_count > 3
        and len(separator_counts) > 1
        and (
            sum(separator_counts) == (len(separator_counts) - 1) * (column_count - 1)
            or full_row_count > max(1, len(separator_counts) / 2)
        )
    )
