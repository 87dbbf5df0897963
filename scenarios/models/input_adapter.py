"""Conversion of cleaned features, which moves may have changed, to a model's inputs."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from fairveil.mechanisms.errors import InputError
from fairveil.mechanisms.scorers.linear import is_categorical
from fairveil.scenarios.names import casefold_name
from fairveil.scenarios.schema.decision_maker import SCORER_KEY
from fairveil.scenarios.tables.feature_roles import RAW_SUFFIX, get_source_column

FLOAT64 = np.dtype("f8")


@dataclass(frozen=True, eq=False)
class _NumberConverter:
    """A converter that casts a numeric `feature` to `dtype`, with `fill_value` for NaN."""

    feature: str
    dtype: Any = FLOAT64
    fill_value: float = np.nan

    def convert_features(self, features: pd.DataFrame) -> Any:
        """Return the input for `features`. It remains float if an integer cast would change it."""
        values = features[self.feature].to_numpy("f8")
        values = np.where(np.isnan(values), self.fill_value, values)
        if self.dtype.kind == "m":
            return pd.to_timedelta(values, unit="D").round("us").astype(self.dtype).array
        if not isinstance(self.dtype, np.dtype):
            return values
        with np.errstate(invalid="ignore", over="ignore"):
            cast_values = values.astype(self.dtype)
        return cast_values if self.dtype.kind == "f" or (cast_values == values).all() else values


@dataclass(frozen=True, eq=False)
class _LookupConverter:
    """A converter that maps each of the `keys` of `feature` to the same entry of `values`."""

    feature: str
    keys: pd.Index
    values: pd.Series

    def convert_features(self, features: pd.DataFrame) -> Any:
        """Return the input for `features`, or raise `InputError` for a value not in `keys`."""
        if (indices := self.find_indices(features)).min(initial=0) < 0:
            value = features[self.feature].iloc[indices.argmin()]
            raise InputError(
                f"no row in use holds {value!r} in {self.feature!r}, so the model's input for "
                "that value is unknown.",
                key=SCORER_KEY,
            )
        return self.values.iloc[indices].reset_index(drop=True)

    def find_indices(self, features: pd.DataFrame) -> np.ndarray:
        """Return the index in `keys` of each row of `features`, or -1."""
        column = features[self.feature]
        if is_categorical(column):
            return np.append(self.keys.get_indexer(column.cat.categories), -1)[column.cat.codes]
        return self.keys.get_indexer(column)


@dataclass(frozen=True, eq=False)
class _MutableConverter:
    """A converter that returns a row's uncleaned cell until a move changes `feature`.

    `cleaned_by_raw` gives the cleaned value of each raw category. A number can move only if its
    cleaned value is not missing.
    """

    feature: str
    moved: _NumberConverter | _LookupConverter
    unmoved: _NumberConverter | _LookupConverter
    cleaned_by_raw: _LookupConverter | None

    def convert_features(self, features: pd.DataFrame) -> Any:
        """Return the input for `features`, from `moved` or `unmoved` for each row."""
        column = features[self.feature].reset_index(drop=True)
        is_unmoved = column.isna()
        if self.cleaned_by_raw:
            is_unmoved = column.astype(object) == self.cleaned_by_raw.convert_features(features)
        moved, unmoved = (
            pd.Series(converter.convert_features(features))
            for converter in (self.moved, self.unmoved)
        )
        return unmoved.where(is_unmoved, moved)


type Converter = _NumberConverter | _LookupConverter | _MutableConverter


class InputAdapter:
    """A function from a frame of features to the frame that a model takes."""

    def __init__(self, converters: Mapping[str, Converter]) -> None:
        self._converters = converters  # by the model's name for each input
        self.is_separable = not any(isinstance(c, _MutableConverter) for c in converters.values())

    @classmethod
    def from_inputs(
        cls,
        features: pd.DataFrame,
        inputs: pd.DataFrame,
        feature_names: Mapping[str, str],
        mutable: Collection[str],
    ) -> Self:
        """Return the adapter that maps the rows of `features` to the same rows of `inputs`."""
        return cls({
            name: _build_converter(features, feature_names[name], values, mutable)
            for name, values in inputs.items()
        })  # fmt: skip

    @classmethod
    def from_features(cls, features: pd.DataFrame, keeps_categorical: bool) -> Self:
        """Return the adapter for a model that is fitted here, which gets the cleaned features.

        With `keeps_categorical`, whole numbers are integers, which CatBoost accepts as categories.
        Without it, categories get the dtype that pandas would infer from a file.
        """
        converters: dict[str, Converter] = {}
        for name, column in features.items():
            if not is_categorical(column):
                dtype = np.dtype("i8") if keeps_categorical else FLOAT64
                converters[name] = _NumberConverter(name, dtype)
                continue
            keys = column.cat.categories
            values = (
                pd.Series(pd.Categorical(keys, keys)) if keeps_categorical else _infer_dtype(keys)
            )
            converters[name] = _LookupConverter(name, keys, values)
        return cls(converters)

    @property
    def features(self) -> list[str]:
        """The features that the inputs depend on."""
        return [
            part.feature
            for converter in self._converters.values()
            for part in (
                (converter.moved, converter.unmoved)
                if isinstance(converter, _MutableConverter)
                else (converter,)
            )
        ]

    def get_categories(self, feature: str) -> list[str]:
        """Return the categories of `feature` that can be converted."""
        return next(
            list(converter.keys)
            for converter in self._converters.values()
            if isinstance(converter, _LookupConverter) and converter.feature == feature
        )

    def __call__(self, features: pd.DataFrame) -> pd.DataFrame:
        return pd.DataFrame(
            {name: c.convert_features(features) for name, c in self._converters.items()}
        )


def _build_converter(
    features: pd.DataFrame, name: str, inputs: pd.Series, mutable: Collection[str]
) -> Converter:
    """Return the converter from the feature `name` to `inputs`, with a raw feature if needed."""
    feature, raw_name = features[name], get_source_column(name) + RAW_SUFFIX
    converter, is_exact = _fit_converter(feature, inputs)
    if is_exact or raw_name not in features:
        return converter
    unmoved, _ = _fit_converter(features[raw_name], inputs)
    if name not in mutable:
        return unmoved
    cleaned_by_raw = None
    if is_categorical(feature):
        cleaned_by_raw, _ = _fit_lookup(features[raw_name], feature.astype(object))
    return _MutableConverter(name, converter, unmoved, cleaned_by_raw)


def _fit_converter(
    feature: pd.Series, inputs: pd.Series
) -> tuple[_NumberConverter | _LookupConverter, bool]:
    """Return a converter from `feature` to `inputs`, and whether it is exact for every row."""
    if is_categorical(feature) or inputs.dtype.kind not in "biufm":
        return _fit_lookup(feature, inputs)
    sentinels = inputs[feature.isna().to_numpy()].unique()
    fill_value = np.nan
    if len(sentinels) == 1 and inputs.dtype.kind != "m" and not pd.isna(sentinels[0]):
        fill_value = float(sentinels[0])
    return _NumberConverter(str(feature.name), inputs.dtype, fill_value), len(sentinels) <= 1


def _fit_lookup(feature: pd.Series, inputs: pd.Series) -> tuple[_LookupConverter, bool]:
    """Map each value of `feature` to its most frequent input, and return whether that is exact."""
    feature_codes, keys = pd.factorize(feature, use_na_sentinel=False)
    pairs = feature_codes * (len(inputs) + 1) + (pd.factorize(inputs)[0] + 1)
    _, rows, counts = np.unique(pairs, return_index=True, return_counts=True)
    rows = rows[np.argsort(-counts, kind="stable")]
    rows = rows[np.unique(feature_codes[rows], return_index=True)[1]]
    converter = _LookupConverter(str(feature.name), pd.Index(np.asarray(keys)), inputs.iloc[rows])
    return converter, len(counts) == len(keys)


def _infer_dtype(categories: pd.Index) -> pd.Series:
    """Return the names in `categories` as `pandas.read_csv` would parse them."""
    text = pd.Series(categories, dtype=object).where(categories != "")
    numbers, casefolded = pd.to_numeric(text, errors="coerce"), text.map(casefold_name)
    if numbers.count() == text.count():
        return numbers
    return casefolded == "true" if casefolded.isin(["true", "false"]).all() else text
