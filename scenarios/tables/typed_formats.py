"""Readers for the file formats that store column types, with one library call for each."""

import codecs
import io
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd

from fairveil.scenarios.tables.raw_table import RawTable

NON_RESPONSE = re.compile(
    r"refus|unknown|missing|n[o'’]?t know|no (answer|response|data)|^(n/?a|niu|dk)$"
    r"|not (applic|avail|answer|ascert|report|stated|provided|in universe)",
    re.IGNORECASE,
)

# takes an open binary file and an encoding
type TypedReader = Callable[[Any, str], RawTable]


def _apply_value_labels(frame: pd.DataFrame, labels: Mapping[str, Mapping[Any, str]]) -> RawTable:
    """Replace the codes in `frame` by their `labels`, in the columns where every code has one.

    Other columns retain their values, and their non-response codes are recorded.
    """
    non_response_codes = {}
    for name, label_by_code in labels.items():
        codes = frame[name].dropna().unique().tolist()
        if all(code in label_by_code for code in codes):
            frame[name] = frame[name].map(label_by_code).astype("category")
        else:
            non_response_codes[name] = [
                code for code in codes if NON_RESPONSE.search(label_by_code.get(code, ""))
            ]
    return replace(RawTable.from_typed(frame), non_response_codes=non_response_codes)


def _read_stata(file: Any, encoding: str) -> RawTable:
    """Read a Stata `file` with its value labels. The format determines the encoding."""
    with pd.read_stata(file, convert_categoricals=False, iterator=True) as reader:
        frame, label_sets = reader.read(), reader.value_labels()
        # pandas has no public accessor for the name of each column's label set.
        set_names = zip(frame, reader._lbllist, strict=True)
    labels = {name: label_sets[set_name] for name, set_name in set_names if set_name in label_sets}
    return _apply_value_labels(frame, labels)


def _read_with_readstat(function_name: str, file: Any, encoding: str) -> RawTable:
    """Read a SAS or SPSS `file` with its value labels, using pyreadstat's `function_name`."""
    import pyreadstat

    codec = codecs.lookup(encoding).name
    # With the default `encoding`, use the encoding that the file declares.
    options = {} if codec == "utf-8-sig" else {"encoding": codec}
    try:
        frame, metadata = getattr(pyreadstat, function_name)(file, **options)
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError) as error:
        raise ValueError(str(error)) from None
    return _apply_value_labels(frame, metadata.variable_value_labels)


def _read_arff(file: Any, encoding: str) -> RawTable:
    """Read an ARFF `file`, and decode its nominal attributes, which SciPy returns as bytes."""
    from scipy.io import arff

    frame = pd.DataFrame(arff.loadarff(io.TextIOWrapper(file, encoding))[0])
    return RawTable.from_typed(
        frame.apply(lambda cells: cells.str.decode("ascii") if cells.dtype == object else cells)
    )


TYPED_READERS: dict[str, TypedReader] = {
    ".parquet": lambda file, encoding: RawTable.from_typed(pd.read_parquet(file)),
    ".dta": _read_stata,
    ".sas7bdat": partial(_read_with_readstat, "read_sas7bdat"),
    ".xpt": partial(_read_with_readstat, "read_xport"),
    ".sav": partial(_read_with_readstat, "read_sav"),
    ".zsav": partial(_read_with_readstat, "read_sav"),
    ".arff": _read_arff,
}
