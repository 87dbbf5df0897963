"""Sphinx configuration, used by `make docs`.

The source directory is the repository root, so that relative links to the README and the changelog
resolve in the same way on the site as on a Git host.
"""

import re
from importlib.metadata import version as get_version
from pathlib import Path
from typing import Any

project = "fairveil"
release = get_version(project)

extensions = ["myst_parser", "numpydoc", "sphinx.ext.autodoc", "sphinx.ext.autosummary"]
root_doc = "docs/index"
include_patterns = [
    "README.md",
    "CHANGELOG.md",
    "docs",
    "docs/**",
    "scenarios",
    "scenarios/data",
    "scenarios/data/README.md",
]
exclude_patterns = ["docs/_templates"]
# Absolute, since autosummary would resolve a relative path against the source directory.
templates_path = [str(Path(__file__).parent / "_templates")]

myst_heading_anchors = 4  # with a Git host's anchor names, down to this heading level
default_role = "literal"
autodoc_typehints = "none"  # the docstrings give the types
autodoc_member_order = "groupwise"
numpydoc_show_class_members = False
toc_object_entries_show_parents = "hide"

html_theme = "pydata_sphinx_theme"
html_title = f"{project} {release}"
html_additional_pages = {"index": "redirect.html"}
html_show_copyright = html_copy_source = False
html_sidebars: dict[str, list[str]] = {"docs/first-answer": []}
html_theme_options = {"secondary_sidebar_items": ["page-toc"]}

# The methods and properties that the API reference shows for each class. They are listed because
# classes also have internal members, and members inherited from Mesa, pydantic and scikit-learn.
# Plain attributes are in the Attributes section of the class's docstring.
PUBLIC_MEMBERS = {
    "Applicant": (
        "accepted beliefs best_response best_response_features cell cost cost_weight features "
        "group index menu move neighbours newcomer policy qualification qualified rate row score "
        "score_change"
    ),
    "Applicants": (
        "accepted beliefs chances cost group move position qualification qualified rate "
        "read_column score terms true_chances xp"
    ),
    "Audit": (
        "alternative_is_better alternative_verdict better_methods comparison four_fifths notes "
        "plot save summary table thresholds"
    ),
    "Blinder": "fit get_feature_names_out transform",
    "DecisionMaker": "mechanism scorer thresholds",
    "FairClassifier": "decision_function fit load predict save",
    "InputError": "",
    "Measurement": "four_fifths",
    "RandomisedRule": "chance predict",
    "Result": (
        "acceptance at by_replicate cells chance_gaps differences failures four_fifths "
        "group_differences moves notes people plot regimes save summary swept"
    ),
    "Scenario": "",
    "StrategicModel": (
        "agents applicant candidates carry_over decide graph grid learn load measures regime "
        "respond round_index save step trajectories"
    ),
    "Study": "failures save",
    "ThresholdClassifier": "fit predict score",
    "ThresholdRule": "predict",
}
# Users receive instances of these classes, so their constructors are not documented.
RETURNED_CLASSES = {
    "Applicant",
    "Applicants",
    "Audit",
    "DecisionMaker",
    "Measurement",
    "RandomisedRule",
    "Result",
    "Scenario",
    "Study",
    "ThresholdRule",
}
autosummary_context = {"public_members": PUBLIC_MEMBERS, "returned_classes": RETURNED_CLASSES}
# On a case-insensitive file system, this page would overwrite that of `fairveil.audit`.
autosummary_filename_map = {"fairveil.Audit": "fairveil.Audit-class"}

# Pages whose table of links is also their table of contents.
SECTION_PAGES = {"docs/index", "docs/guide", "docs/reference", "docs/contributing"}
# Pages that the manual links to, and that are in no table of contents.
ORPHAN_PAGES = {"README", "scenarios/data/README"}


def add_navigation(app: Any, page_name: str, source: list[str]) -> None:
    """Add Sphinx's navigation markup to `source`, since a Git host would show it as text."""
    if page_name in SECTION_PAGES:
        links = re.findall(r"^\| \[(.+?)\]\((.+?)\.md\)", source[0], re.MULTILINE)
        entries = "".join(f"{title} <{path}>\n" for title, path in links)
        source[0] += f"\n```{{toctree}}\n:hidden:\n\n{entries}```\n"
    elif page_name in ORPHAN_PAGES:
        source[0] = f"---\norphan: true\n---\n{source[0]}"


def setup(app: Any) -> None:
    """Register `add_navigation` with the Sphinx application `app`."""
    app.connect("source-read", add_navigation)
