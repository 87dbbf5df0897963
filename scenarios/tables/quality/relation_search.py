"""The search for columns that are a scaled ratio, product, sum or difference of two others.

Each operation has an inverse among the others, so it is enough to combine one given column with
every other, and to compare the results with every column. That screen uses a few dozen rows. The
triples that pass it are then fitted in every direction.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from fairveil.mechanisms.typing import Floats, Indexes
from fairveil.scenarios.schema.feature_constraints import find_step
from fairveil.scenarios.tables.derived_columns import RELATIVE_TOLERANCE

SCREEN_ROW_COUNT, FIT_ROW_COUNT = 48, 400
MIN_ROW_COUNT, MIN_DISTINCT_VALUES, MAX_MODE_SHARE = 12, 6, 0.5
MAX_COLUMNS = 1000
# For each screened column, the most candidates that pass the first stage and the second.
MAX_CONCORDANT_CANDIDATES, MAX_TRIPLES = 500, 16
MIN_CONCORDANCE, CONCORDANCE_MARGIN, MAX_SCREEN_ERROR = 0.75, 0.1, 0.1
SCREEN_LEVELS = np.array([[0.5], [0.85]])  # quantiles; the second finds an input that is mostly 0
MIN_EXACT_SHARE = 0.9  # of rows, so that a cap or a few corrections do not hide a formula
MAX_APPROXIMATE_ERROR = 0.02  # the median relative error
# A formula's error must be under this share of that of a constant, or of either input alone.
MAX_RELATIVE_RESIDUAL = 0.2

# By template: the operation, and the factor on the second operand, for months against years.
OPERATIONS = {
    "{} / {}": (np.divide, 1),
    "{} * {}": (np.multiply, 1),
    "{} + {}": (np.add, 1),
    "{} - {}": (np.subtract, 1),
    "{} + 12 * {}": (np.add, 12),
    "{} - 12 * {}": (np.subtract, 12),
    "{} + {} / 12": (np.add, 1 / 12),
    "{} - {} / 12": (np.subtract, 1 / 12),
}
# Changes of units, as (multiplier, divisor): a power of ten, with any number of periods in a year.
SCALES = [
    (multiplier * 10 ** max(exponent, 0), divisor * 10 ** max(-exponent, 0))
    for period in (1, 12, 52, 365)
    for multiplier, divisor in dict.fromkeys([(period, 1), (1, period)])
    for exponent in range(-6, 7)
]
LOG_SCALES = np.log([multiplier / divisor for multiplier, divisor in SCALES])


@dataclass(frozen=True)
class Relation:
    """The finding that the column `target` follows `formula`, which reads `inputs`."""

    target: str
    inputs: tuple[str, str]
    formula: str
    exact_share: float  # of the rows, in which they agree up to the target's rounding
    error: float  # the median relative error
    # Whether the target is continuous, or differs from the formula as rounding would make it.
    looks_computed: bool

    @property
    def is_exact(self) -> bool:
        """Whether nearly every row agrees with the formula, as opposed to being close to it."""
        return self.exact_share >= MIN_EXACT_SHARE


class RelationSearch:
    """The search among the numeric `columns`, of which the first `MAX_COLUMNS` are used."""

    def __init__(self, columns: Mapping[str, Floats]) -> None:
        self._columns, self._names = columns, list(columns)[:MAX_COLUMNS]
        self._fitted_triples: set[frozenset[str]] = set()
        row_count = len(columns[self._names[0]])
        self._fit_rows = np.random.default_rng(0).choice(
            row_count, min(row_count, FIT_ROW_COUNT), replace=False
        )
        sample = np.array([columns[name][self._fit_rows] for name in self._names])
        # The screen uses the most complete rows, since zeros and blanks fit many formulas.
        blank_counts = (np.isnan(sample) | (sample == 0)).sum(axis=0)
        self._sample = sample[:, np.argsort(blank_counts, kind="stable")[:SCREEN_ROW_COUNT]]
        self._signs = _compute_step_signs(self._sample)
        self._pair_concordances = self._measure_concordances(self._signs)

    def find_triples(
        self, name: str, is_known: Callable[[set[str]], bool]
    ) -> Iterator[list[Relation]]:
        """Yield the directions that hold, for each new triple of columns that includes `name`.

        A triple for which `is_known` is true is skipped.
        """
        if name not in self._names:
            return
        with np.errstate(all="ignore"):
            triples = [
                triple
                for triple in self._screen_triples(self._names.index(name))
                if frozenset(triple) not in self._fitted_triples and not is_known(set(triple))
            ]
            self._fitted_triples.update(map(frozenset, triples))
            fits = [self._fit_directions(triple) for triple in triples]
        yield from filter(None, fits)

    def _screen_triples(self, index: int) -> list[tuple[str, ...]]:
        """Return the triples in which one column is proportional to a result of column `index`."""
        sample = self._sample
        results = np.concatenate(
            [operation(sample[index], factor * sample) for operation, factor in OPERATIONS.values()]
        )
        # The order of consecutive rows is independent of scale, and robust to rounding and blanks.
        shape = len(OPERATIONS), len(sample), len(sample)  # the last axes are operand and target
        concordances = self._measure_concordances(_compute_step_signs(results)).reshape(shape)
        concordances[:, index] = concordances[:, :, index] = 0
        concordances[:, range(len(sample)), range(len(sample))] = 0
        minimums = np.maximum(concordances.max(axis=1) - CONCORDANCE_MARGIN, MIN_CONCORDANCE)
        candidates = np.flatnonzero(concordances >= minimums[:, None])
        result_indexes, targets = np.divmod(candidates, len(sample))
        operands, scores = result_indexes % len(sample), concordances.ravel()[candidates]
        # A result that only follows its dominant operand is no better than that operand alone.
        pairs = self._pair_concordances
        gains = scores - np.maximum(pairs[index, targets], pairs[operands, targets])
        best = np.lexsort((-gains, -scores))[:MAX_CONCORDANT_CANDIDATES]
        result_indexes, targets, operands = result_indexes[best], targets[best], operands[best]

        errors = _measure_dispersion(sample[targets] / results[result_indexes], SCREEN_LEVELS)
        is_close = errors[0] <= MAX_SCREEN_ERROR
        errors, targets, operands = errors[:, is_close], targets[is_close], operands[is_close]
        simpler_errors = [
            _measure_dispersion(sample[targets] / divisor, SCREEN_LEVELS)
            for divisor in (1, sample[index], sample[operands])
        ]
        shares = np.fmin.reduce(errors / np.min(simpler_errors, axis=0))
        triples = {
            frozenset((operands[i], targets[i])): None
            for i in np.argsort(shares, kind="stable")
            if shares[i] <= MAX_RELATIVE_RESIDUAL
        }
        return [
            tuple(self._names[i] for i in sorted((index, *pair)))
            for pair in list(triples)[:MAX_TRIPLES]
        ]

    def _measure_concordances(self, signs: Floats) -> Floats:
        """Return the absolute mean product of each row of `signs` with each column's signs."""
        counts = np.maximum(np.abs(signs) @ np.abs(self._signs).T, MIN_ROW_COUNT)
        return np.abs(signs @ self._signs.T) / counts

    def _fit_directions(self, triple: tuple[str, ...]) -> list[Relation]:
        """Return the best formula for each column of `triple` that follows from the other two."""
        relations = []
        values = {name: self._columns[name][self._fit_rows] for name in triple}
        for target in triple:
            orders = list(permutations(name for name in triple if name != target))
            forms = [(template, inputs) for template in OPERATIONS for inputs in orders]
            results = np.array([_evaluate_form(*form, values) for form in forms])
            factors = _compute_row_quantiles(values[target] / results, 0.5)
            scale_indexes = np.abs(np.log(factors)[:, None] - LOG_SCALES).argmin(axis=1)
            scaled = np.exp(LOG_SCALES[scale_indexes])[:, None] * results
            errors = _compute_row_quantiles(np.abs(scaled / values[target] - 1), 0.9)
            # Rounding errors must not decide between two spellings of one formula.
            best = int(np.argmax(errors <= np.fmin.reduce(errors) + 1e-9))
            candidate = target, *forms[best], SCALES[scale_indexes[best]]
            if _verify_form(*candidate, values) and (
                relation := _verify_form(*candidate, self._columns)
            ):
                relations.append(relation)
        # If one direction is exact, the others differ from their formulas only by its rounding.
        has_exact = any(relation.is_exact for relation in relations)
        return [item for item in relations if has_exact or item.error <= MAX_APPROXIMATE_ERROR]


def _verify_form(
    target: str,
    template: str,
    inputs: tuple[str, ...],
    scale: tuple[int, int],
    columns: Mapping[str, Floats],
) -> Relation | None:
    """Return the relation of `target` to a formula if it holds in `columns`, or else None."""
    expected = _evaluate_form(template, inputs, columns) * scale[0] / scale[1]
    is_trivial = (expected == 0) & (columns[target] == 0)
    rows = np.flatnonzero(np.isfinite(expected) & ~np.isnan(columns[target]) & ~is_trivial)
    expected, actual = expected[rows], columns[target][rows]
    sampled = slice(None, None, max(1, len(rows) // FIT_ROW_COUNT))
    errors, sample = np.abs(actual - expected), actual[sampled]
    value_counts = np.unique_counts(sample).counts
    # A column of codes is within its rounding of many formulas.
    if len(value_counts) < MIN_DISTINCT_VALUES or len(sample) < max(
        MIN_ROW_COUNT, value_counts.max() / MAX_MODE_SHARE
    ):
        return None
    error = _compute_row_quantiles((errors[sampled] / np.abs(sample))[None], 0.5)[0]
    if not error <= MAX_SCREEN_ERROR:
        return None
    step = find_step(sample)
    is_exact = errors <= np.maximum(step * (1 - 1e-9), RELATIVE_TOLERANCE * np.abs(expected))
    is_formula = is_exact.mean() >= MIN_EXACT_SHARE
    divisors = [np.ones(len(sample)), *(columns[name][rows[sampled]] for name in inputs)]
    simpler_error = _measure_dispersion(sample / divisors, 0.9 if is_formula else 0.5).min()
    if not max(error / MAX_RELATIVE_RESIDUAL, RELATIVE_TOLERANCE) < simpler_error:
        return None
    return Relation(
        target,
        (inputs[0], inputs[1]),
        _format_formula(template, inputs, *scale),
        float(is_exact.mean()),
        float(error),
        bool(not step or np.median(errors[sampled]) > step / 10),
    )


def _evaluate_form(template: str, inputs: tuple[str, ...], columns: Mapping[str, Floats]) -> Floats:
    """Return the unscaled operation `template` of the two columns `inputs`."""
    operation, factor = OPERATIONS[template]
    return operation(columns[inputs[0]], factor * columns[inputs[1]])


def _compute_step_signs(rows: Floats) -> Floats:
    """Return the sign of the change between consecutive entries of each row, with 0 for a blank."""
    is_rising, is_falling = rows[:, 1:] > rows[:, :-1], rows[:, 1:] < rows[:, :-1]
    return is_rising.astype("f4") - is_falling


def _compute_row_quantiles(rows: Floats, level: float | Floats) -> Floats:
    """Return a quantile of each row's finite entries. `np.nanquantile` would loop over the rows."""
    ordered = np.sort(np.where(np.isfinite(rows), rows, np.nan), axis=1)
    indexes: Indexes = (level * (np.isfinite(rows).sum(axis=1) - 1)).astype(np.intp)
    return ordered[np.arange(len(rows)), indexes]


def _measure_dispersion(rows: Floats, level: float | Floats) -> Floats:
    """Return a quantile of each row's relative deviations from its median, or inf if undefined."""
    deviations = np.abs(rows / _compute_row_quantiles(rows, 0.5)[:, None] - 1)
    return np.nan_to_num(_compute_row_quantiles(deviations, level), nan=np.inf)


def _format_formula(template: str, inputs: tuple[str, ...], multiplier: int, divisor: int) -> str:
    """Return the text of the operation `template` on `inputs`, with its scale."""
    text = template.format(
        *(name if re.fullmatch(r"[^\W\d]\w*", name) else f"`{name}`" for name in inputs)
    )
    if OPERATIONS[template][0] in (np.add, np.subtract) and multiplier * divisor > 1:
        text = f"({text})"
    return f"{multiplier} * " * (multiplier > 1) + text + f" / {divisor}" * (divisor > 1)
