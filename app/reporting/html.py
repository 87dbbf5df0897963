"""Rendering of `report.html`, a self-contained file that needs no network."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, FileSystemLoader

from fairveil.reporting.charts import PLOTLY_CONFIG
from fairveil.reporting.document import Block, CollapsibleSection, Figure, Heading, Paragraph
from fairveil.reporting.glossary import build_glossary
from fairveil.reporting.panels import build_legend, split_panels

STYLE_SHEET = Path(__file__).with_name("report.css")
SCRIPT = Path(__file__).with_name("report.js")
TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True
)


def render_page(
    title: str,
    blocks: Iterable[Block],
    settings: Mapping[str, Any],
    versions: Mapping[str, str],
    terms: dict[str, str] | None = None,
) -> str:
    """Return an HTML page of `blocks`, followed by a glossary, `settings` and package `versions`.

    `terms` has glossary entries in addition to the standard ones.
    """
    from plotly.offline import get_plotlyjs

    body = list(blocks)
    settings_yaml = yaml.safe_dump(
        _strip_directories(settings), sort_keys=False, allow_unicode=True
    )
    appendix: list[Block] = [
        Heading("Terms"),
        build_glossary(body, terms or {}),
        Heading("Settings"),
        CollapsibleSection("Every setting, with the defaults filled in", settings_yaml),
        Paragraph(", ".join(f"{name} {version}" for name, version in versions.items()), minor=True),
    ]
    return TEMPLATES.get_template("report.html.jinja").render(
        title=title,
        body=render_blocks([*body, *appendix]),
        style=STYLE_SHEET.read_text("utf-8"),
        script=SCRIPT.read_text("utf-8"),
        plotly=get_plotlyjs(),
    )


def render_blocks(blocks: Iterable[Block]) -> str:
    """Return `blocks` as an HTML fragment."""
    return TEMPLATES.get_template("blocks.html.jinja").render(
        blocks=[(type(block).__name__, block) for block in blocks],
        build_legend=build_legend,
        split_panels=split_panels,
        serialize_figure=serialize_figure,
    )


def serialize_figure(figure: Figure) -> str:
    """Return `figure` as JSON for a script element. Plotly escapes whatever could close that."""
    from plotly.io.json import to_json_plotly

    return to_json_plotly(figure | {"config": PLOTLY_CONFIG})


def _strip_directories(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` with each path reduced to its file name, since reports are shared."""

    def strip_value(key: str, value: Any) -> Any:
        """Return `value` without directories, if `key` is one that holds paths."""
        if isinstance(value, dict):
            return _strip_directories(value)
        if str(key).rpartition(".")[2] not in ("file", "scorer", "edges") or not value:
            return value
        return (
            [Path(str(path)).name for path in value]
            if isinstance(value, list)
            else Path(str(value)).name
        )

    return {key: strip_value(key, value) for key, value in settings.items()}
