"""Detection of the columns that identify a person or a record, which are never features."""

import re

import numpy as np
import pandas as pd

MAX_CODE_COUNT = 20  # with more distinct values, a column is not a flag, a count or a type code
SAMPLE_SIZE, MIN_SERIAL_WIDTH = 200, 8

INDIVIDUAL = (
    "applicant|borrower|candidate|client|customer|employee|member|patient|person|student|user"
    "|respondent|taxpayer"
)
PERSON = f"{INDIVIDUAL}|cust|emp|subject|holder|household|hh"
RECORD = (
    "(?:bank)?(?:account|acct)|(?:credit)?card|application|appl?|case|contract|file|loan|policy|record"
    "|row|serial|transaction|national|tax|social|security|insurance|licen[cs]e|drivers?|identity"
    "|identification"
)
QUALIFIER = "co|primary|main|home|work|cell|mobile|contact|unique|personal|universal"
NUMBER = "identifier|id|number|nbr|num|no|nr|reference|ref|key"
PREFIX = f"(?:{PERSON}|{RECORD}|{QUALIFIER}){{0,4}}"
SUFFIX = f"(?:{NUMBER}|address|last|four|digits|hash(?:ed)?|masked){{0,3}}"
# These patterns match a column name in lower case, with everything but its letters removed.
EXPLICIT_NAME = re.compile(
    f"{PREFIX}(?:ssn|itin|nino|iban|uuid|guid|aadhaar|cpf|uli|socsec){SUFFIX}"
    f"|(?:{PREFIX}(?:{PERSON}))?id(?:{NUMBER}|code)?|id(?:{PERSON})"
)
NUMBERED_NAME = re.compile(
    f"{PREFIX}(?:{NUMBER}){{1,2}}|{PREFIX}(?:{PERSON})code|id(?:{RECORD})|[pu]id|{INDIVIDUAL}"
)
# A column with such a name may instead hold a flag or an amount, such as a monthly phone bill.
CONTACT_NAME = re.compile(
    f"{PREFIX}(?:telephone|phone|tel|mobile|fax|e?mail|passport|pan|cif|tin|sin|socialsecurity){SUFFIX}"
)
PERSONAL_NAME = re.compile(
    f"(?:{PERSON}|co|primary|contact|account|card){{0,3}}"
    "(?:(?:first|last|middle|given|family|full|sur|fore|maiden)?name|(?:street|home|ip)?address)"
)
PERSONAL_VALUE = r"[^@\s]+@[^@\s]+\.\w+|\d{3}-\d\d-\d{4}"  # an e-mail address, or an SSN


def split_words(name: str) -> list[str]:
    """Return the words of a column name in lower case, without digits."""
    return re.findall("[a-z]+", re.sub("([a-z])([A-Z])", r"\1 \2", name).lower())


def is_identifier(column: pd.Series) -> bool:
    """Return whether the column's name and values show that it identifies people or records."""
    name = "".join(split_words(str(column.name)))
    patterns = EXPLICIT_NAME, NUMBERED_NAME, CONTACT_NAME, PERSONAL_NAME
    pattern = next((pattern for pattern in patterns if pattern.fullmatch(name)), None)
    if not pattern and pd.api.types.is_numeric_dtype(column):
        return False
    values = pd.Series(column.dropna().head(50 * SAMPLE_SIZE).unique()[:SAMPLE_SIZE], dtype=object)
    text = values.astype(str).str.strip()
    text = text[text != ""]
    if text.str.fullmatch(PERSONAL_VALUE).mean() > 0.5:
        return True
    distinct_count = column.nunique() if pattern else 0
    if distinct_count <= 2:
        return False
    numbers = pd.to_numeric(text, errors="coerce").to_numpy("f8")
    is_numeric = np.isfinite(numbers).mean() > 0.5
    if pattern is EXPLICIT_NAME:
        return True
    is_varied = distinct_count > min(MAX_CODE_COUNT, column.count() / 2)
    if pattern is PERSONAL_NAME:
        return bool(is_varied and not is_numeric)
    if (numbers[np.isfinite(numbers)] % 1).any():
        return False
    is_long = text.str.replace(r"\.0$", "", regex=True).str.count(r"\d").median() >= 6
    return bool(is_long or (is_varied and not (is_numeric and pattern is CONTACT_NAME)))


def has_serial_numbers(column: pd.Series) -> bool:
    """Return whether `column` holds many long integers of one width, whatever its name.

    Amounts vary in width or are rounded, so such values are probably identifiers.
    """
    cells = column.head(SAMPLE_SIZE * 25)
    if cells.dtype.kind in "iuf":
        # Avoid the conversion to text if every number is too short, with a margin for rounding.
        values = cells.to_numpy("f8", na_value=np.nan)
        if not (values > 0.9 * 10 ** (MIN_SERIAL_WIDTH - 1)).any():
            return False
    sample = cells.dropna().drop_duplicates().head(SAMPLE_SIZE)
    numbers = pd.to_numeric(sample.astype("string"), errors="coerce").to_numpy(
        "f8", na_value=np.nan
    )
    numbers = numbers[np.isfinite(numbers)]
    if (
        len(numbers) <= max(MAX_CODE_COUNT, len(sample) / 2)
        or numbers.min() < 0
        or (numbers % 1).any()
    ):
        return False
    widths = np.log10(numbers.clip(1)).astype(int) + 1
    width = np.bincount(widths).argmax()
    are_dates = ((numbers > 19e6) & (numbers < 22e6)).all()
    is_uniform = (widths == width).mean() >= 0.8 and (numbers % 10 == 0).mean() < 0.5
    return bool(width >= MIN_SERIAL_WIDTH and is_uniform and not are_dates)
