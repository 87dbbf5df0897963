"""Loading of model files, by suffix. No supported format can execute code."""

import re
from collections.abc import Callable
from pathlib import Path

from fairveil.mechanisms.errors import InputError, format_list
from fairveil.mechanisms.scorers import serialization
from fairveil.scenarios.models.adapters import create_adapter
from fairveil.scenarios.models.base import ModelAdapter, summarise_error
from fairveil.scenarios.models.native_adapter import NativeScorerAdapter
from fairveil.scenarios.models.onnx_adapter import OnnxAdapter
from fairveil.scenarios.schema.decision_maker import SCORER_KEY

MAX_FILE_BYTES = 10**9
PICKLE_SUFFIXES = (".pkl", ".pickle", ".joblib", ".sav", ".pt", ".pth", ".dill")
# The types in common models that skops does not trust by default. All of them are data.
TRUSTED_TYPES = {
    "collections.OrderedDict",
    "functools.partial",
    "lightgbm.basic.Booster",
    "lightgbm.sklearn.LGBMClassifier",
    "numpy.dtype",
    "sklearn.calibration._CalibratedClassifier",
    "sklearn.calibration._SigmoidCalibration",
    "sklearn.compose._column_transformer._RemainderColsList",
    "sklearn.compose._column_transformer.make_column_selector",
    "sklearn.ensemble._hist_gradient_boosting.binning._BinMapper",
    "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
    "sklearn.neural_network._stochastic_optimizers.AdamOptimizer",
    "sklearn.neural_network._stochastic_optimizers.SGDOptimizer",
    "sklearn.tree._tree.Tree",
    "sklearn.utils.validation.check_array",
    "xgboost.core.Booster",
    "xgboost.sklearn.XGBClassifier",
}
# A search or a calibrator stores its metric and its splitter, which prediction never calls.
TRUSTED_PATTERN = re.compile(
    r"sklearn\.metrics\._scorer\._(Passthrough|Multimetric|Curve)?Scorer"
    r"|sklearn\.metrics\._(classification|ranking)\.[a-z]\w*_(score|loss)"
    r"|sklearn\.model_selection\._split\.[A-Z]\w*(Fold|Split)"
)


def _load_lightgbm(content: bytes) -> ModelAdapter:
    """Load the LightGBM text model in `content`, after checking its length."""
    import lightgbm

    text = content.decode("utf-8-sig").replace("\r\n", "\n").lstrip()
    # LightGBM aborts the process on a truncated or edited file.
    tree_sizes = text.partition("\ntree_sizes=")[2].partition("\n")[0].split()
    tree_text = text[text.find("\nTree=0") : text.find("\nend of trees")]
    if not (
        text.startswith("tree\n") and tree_sizes and len(tree_text) == sum(map(int, tree_sizes))
    ):
        raise ValueError("it is not a whole LightGBM model")
    return create_adapter(lightgbm.Booster(model_str=text))


def _load_xgboost(content: bytes) -> ModelAdapter:
    """Load the XGBoost JSON or UBJSON model in `content`."""
    import xgboost

    if b"learner" not in content[:100]:
        raise ValueError("it is not an XGBoost model")
    return create_adapter(
        xgboost.Booster(model_file=bytearray(content.removeprefix(b"\xef\xbb\xbf")))
    )


def _load_skops(content: bytes) -> ModelAdapter:
    """Load the skops model in `content`, or raise `ValueError` if it has an untrusted type."""
    from skops import io

    required_types = io.get_untrusted_types(data=content)
    if untrusted_types := [
        name
        for name in required_types
        if name not in TRUSTED_TYPES and not TRUSTED_PATTERN.fullmatch(name)
    ]:
        raise ValueError(
            f"it holds {format_list(untrusted_types, 4)}, which could run code. If you trust it, "
            "open "
            "it in Python and give the model there"
        )
    return create_adapter(io.loads(content, trusted=required_types))


# By suffix, the loader and the optional extra that installs its library.
LOADERS: dict[str, tuple[Callable[[bytes], ModelAdapter], str]] = {
    ".txt": (_load_lightgbm, ""),
    ".lgb": (_load_lightgbm, ""),
    ".json": (_load_xgboost, "xgboost"),
    ".ubj": (_load_xgboost, "xgboost"),
    ".skops": (_load_skops, "skops"),
    ".onnx": (OnnxAdapter, "onnx"),
    serialization.SCORER_SUFFIX: (
        lambda content: NativeScorerAdapter(*serialization.decode_scorer_file(content)),
        "",
    ),
}


def read_model_file(path: Path) -> bytes:
    """Return the bytes of `path`. An unsupported, unreadable or oversized file is an error."""
    formats = "LightGBM's .txt, XGBoost's .json or .ubj, .skops, .onnx or our own .scorer"
    if path.suffix.lower() in PICKLE_SUFFIXES:
        raise InputError(
            f"{path.name} is a pickle, which can run code, so it is never opened.",
            key=SCORER_KEY,
            hint=f"Save the model as {formats}, or give it from Python.",
        )
    if path.suffix.lower() not in LOADERS:
        raise InputError(
            f"{path.name!r} is unknown.",
            key=SCORER_KEY,
            hint=f"Give 'logistic', 'boosting', or a model file: {formats}. Give any other model, "
            "such as CatBoost's, from Python.",
        )
    try:
        with path.expanduser().open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.", key=SCORER_KEY) from None
    if len(content) > MAX_FILE_BYTES:
        raise InputError(f"{path.name} is over the limit of 1 GB.", key=SCORER_KEY)
    return content


def load_model(path: Path, content: bytes) -> ModelAdapter:
    """Return the adapter for `content`, in the format that the suffix of `path` indicates."""
    loader, extra = LOADERS[path.suffix.lower()]
    try:
        return loader(content)
    except InputError:
        raise
    except ImportError as error:
        install_hint = f" The extra {extra!r} brings it." * (
            bool(extra) and extra in str(error.name)
        )
        raise InputError(f"{path.name} needs {error.name}.{install_hint}", key=SCORER_KEY) from None
    except Exception as error:  # each library has its own exception types
        reason = "it is a pickle" if content[:1] == b"\x80" else summarise_error(error)
        raise InputError(
            f"cannot read {path.name}: {reason.rstrip('.')}.", key=SCORER_KEY
        ) from None
