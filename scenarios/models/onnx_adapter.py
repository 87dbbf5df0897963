"""The adapter for an ONNX graph that gives the probabilities of two classes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fairveil.mechanisms.errors import InputError, format_list
from fairveil.mechanisms.scorers.trees import to_log_odds
from fairveil.mechanisms.typing import Floats
from fairveil.scenarios.models.base import NUMBER, TEXT, ColumnSpec, ModelAdapter
from fairveil.scenarios.schema.decision_maker import SCORER_KEY

TOLERANCE = 1e-4


class OnnxAdapter(ModelAdapter):
    """An ONNX graph. If it has several inputs of width 1, their names are the column names."""

    def __init__(self, content: bytes) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        self._content = content
        self._session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        self._inputs = self._session.get_inputs()
        self._widths = [node.shape[1] if len(node.shape) > 1 else 1 for node in self._inputs]
        if len(self._inputs) > 1 and set(self._widths) == {1}:
            self.names = [node.name for node in self._inputs]
        sizes = [size for node in self._inputs for size in node.shape[:1] if isinstance(size, int)]
        self._batch_size = max(sizes, default=0)
        outputs = [
            node.name
            for node in self._session.get_outputs()
            if ("float" in node.type or "double" in node.type) and "label" not in node.name.lower()
        ]
        self._outputs = [name for name in outputs if "prob" in name.lower()] or outputs

    def __reduce__(self) -> tuple[Any, ...]:
        return OnnxAdapter, (self._content,)

    def get_column_specs(self, cells: Sequence[pd.Series | None]) -> list[ColumnSpec]:
        """Return `TEXT` for each column of a string input, and `NUMBER` for all others."""
        return [
            TEXT if "string" in node.type else NUMBER
            for node, width in zip(self._inputs, self._get_widths(len(cells)), strict=True)
            for _ in range(width)
        ]

    def compute_scores(self, frame: pd.DataFrame) -> Floats:
        """Return the log-odds for `frame`, in batches if the graph has a fixed batch size."""
        feed, start = {}, 0
        for node, width in zip(self._inputs, self._get_widths(frame.shape[1]), strict=True):
            feed[node.name] = _build_tensor(frame.iloc[:, start : start + width], node)
            start += width
        row_count, batch_size = len(frame), self._batch_size or len(frame)
        batches = []
        for start in range(0, row_count, batch_size):
            # Pad the last batch with copies of the last row.
            rows = np.arange(start, start + batch_size).clip(max=row_count - 1)
            outputs = self._session.run(
                self._outputs, {name: values[rows] for name, values in feed.items()}
            )
            batches.append(np.column_stack(list(map(_convert_output, outputs))))
        probabilities = np.vstack(batches)[:row_count].astype("f8")
        is_pair = probabilities.shape[1] == 2 and np.allclose(probabilities.sum(1), 1, 0, TOLERANCE)
        is_bounded = probabilities.min() >= -TOLERANCE and probabilities.max() <= 1 + TOLERANCE
        if not (is_bounded and (is_pair or probabilities.shape[1] == 1)):
            raise InputError(
                f"its output ({format_list(self._outputs)}) should be the probabilities of two "
                "classes.",
                key=SCORER_KEY,
                hint="Export it with those, or give its scores as population.score.",
            )
        return to_log_odds(probabilities[:, -1])

    def _get_widths(self, column_count: int) -> list[int]:
        """Return each input's number of columns. A dynamic dimension takes all `column_count`."""
        widths = [width if isinstance(width, int) else column_count for width in self._widths]
        if sum(widths) != column_count:
            raise InputError(
                f"the model takes {sum(widths)} columns, not {column_count}.",
                key=f"{SCORER_KEY}_columns",
            )
        return widths


def _build_tensor(columns: pd.DataFrame, node: Any) -> np.ndarray:
    """Return `columns` as an array with the element type and rank of the graph input `node`."""
    element_type = node.type.removeprefix("tensor(").removesuffix(")")
    dtype = np.dtype({"float": "f4", "double": "f8", "string": "O"}.get(element_type, element_type))
    if dtype.kind in "iub" and (columns.to_numpy("f8") % 1 != 0).any():
        raise InputError(
            f"its input {node.name!r} takes whole numbers, but {format_list(columns)} has missing "
            "or "
            "fractional values.",
            key=SCORER_KEY,
        )
    values = columns.to_numpy(dtype)
    return values.ravel() if len(node.shape) == 1 else values


def _convert_output(output: Any) -> np.ndarray:
    """Return `output` as an array. A ZipMap gives one column for each class, in sorted order."""
    if isinstance(output, np.ndarray):
        return output
    classes = sorted(output[0])
    return np.array([[row[label] for label in classes] for row in output])
