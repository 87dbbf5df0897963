"""Loading of a `Scenario` from a name, a file, a dict or a DataFrame, with overrides."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from fairveil.mechanisms.errors import InputError, format_list
from fairveil.scenarios.datasets import DATASETS
from fairveil.scenarios.names import BOOLEAN_WORDS, casefold_name
from fairveil.scenarios.schema.decision_maker import LEARNERS, SCORER_KEY, SCORERS_KEY
from fairveil.scenarios.schema.error_messages import convert_validation_error
from fairveil.scenarios.schema.feature_constraints import normalise_features
from fairveil.scenarios.schema.fields import find_section_class, is_number
from fairveil.scenarios.schema.network import EDGES_KEY
from fairveil.scenarios.schema.scenario import Scenario
from fairveil.scenarios.yaml_loader import MAX_CHARACTERS, parse_yaml

FILE_KEYS = ("population.file", SCORER_KEY, "agents.network", EDGES_KEY)
DESCRIPTION_NEUTRAL_KEYS = {"seed", "rounds", "replicates", "regimes", "size", "bootstrap", "trace"}
# Mappings whose own keys can hold dots.
DOTTED_NAME_KEYS = {"sweep", "uncertain", "by_group", "derived", "classes", "monotone"}
BUNDLED_DIRECTORY = Path(__file__).with_name("bundled")
BUNDLED_SCENARIOS = {path.stem: path for path in sorted(BUNDLED_DIRECTORY.glob("*.yaml"))}


def load_scenario(source: Any, /, **changes: Any) -> Scenario:
    """Load and validate a scenario, with any of its keys overridden.

    Parameters
    ----------
    source : str, path-like, dict, Scenario or pandas.DataFrame
        The name of a bundled scenario, the path of a YAML file, a scenario's keys, or a table to
        use as the population. It is not modified. Paths in a file are relative to that file.
    **changes
        Scenario keys to override, applied in order. A dotted key reaches into a section, and a
        dict is merged into the section that it names. ``data`` is a DataFrame that replaces the
        population's file or data set.

    Returns
    -------
    Scenario
        The validated scenario. No data have been read yet.

    Raises
    ------
    InputError
        If the file cannot be read, a key is unknown or invalid, or two settings are incompatible.

    Examples
    --------
    >>> load_scenario("adult", rounds=10, agents={"belief": {"rate": 0.1}}).agents.belief.rate
    0.1
    >>> load_scenario("adult", **{"agents.cost.weight": 4}).agents.cost.weight
    4.0
    """
    try:
        return Scenario.model_validate(merge_settings(source, changes))
    except ValidationError as error:
        raise convert_validation_error(error, Scenario) from None


def merge_settings(source: Any, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys of `source` with `changes`, as `load_scenario` would validate them."""
    if isinstance(source, str | os.PathLike):
        tree = _read_scenario_file(source)
        is_bundled = (
            not Path(source).expanduser().is_file() or Path(source) in BUNDLED_SCENARIOS.values()
        )
        if is_bundled and not DESCRIPTION_NEUTRAL_KEYS.issuperset(
            _iter_leaf_keys(expand_dotted_keys(changes))
        ):
            tree.pop("description", None)  # the overrides may make it false
    elif isinstance(source, Scenario | Mapping):
        tree = _copy_as_dicts(source, drop_dataset_defaults="population.dataset" in changes)
    elif hasattr(source, "columns"):
        tree = {"population": {"data": source}}
    else:
        raise InputError(
            "A scenario is a bundled name, a path, a dict, a Scenario or a DataFrame, "
            f"not {type(source).__name__}."
        )
    for key, value in changes.items():
        if key != "data":
            _apply_override(tree, key.split("."), _copy_as_dicts(value), Scenario)
        elif value is not None:
            _apply_override(
                tree, ["population"], {"data": value, "file": None, "dataset": None}, Scenario
            )
    return tree


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Return the overrides from the arguments of `--set key=value`. Each value is YAML."""
    changes: dict[str, Any] = {}
    for assignment in assignments:
        key, separator, value = (part.strip() for part in assignment.partition("="))
        if not separator or not key:
            raise InputError(
                "write key=value, as in agents.belief.rate=0.1.", key=f"--set {assignment}"
            )
        changes.pop(key, None)  # a repeated key is applied in its last position
        # YAML would read the label >50K as the start of a block of text.
        changes[key] = value if value.startswith(">") else parse_yaml(value, f"--set {key}")
    return changes


def to_yaml(scenario: Scenario) -> str:
    """Return the explicitly set keys of `scenario`, as YAML that loads to an equal scenario."""
    settings = scenario.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, default_flow_style=None)


def expand_dotted_keys(changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return `changes` as nested dicts, in which each dotted key has become a path."""
    tree: dict[str, Any] = {}
    for key, value in changes.items():
        _apply_override(tree, key.split("."), value, None)
    return tree


def _iter_leaf_keys(tree: Mapping[str, Any]) -> Iterator[str]:
    """Yield the innermost keys of `tree`. The `trace` section counts as one key."""
    for key, value in tree.items():
        yield from (
            _iter_leaf_keys(value) if isinstance(value, Mapping) and key != "trace" else [key]
        )


def _read_scenario_file(source: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the keys of a file or a bundled scenario, with its relative paths made absolute."""
    path = Path(source).expanduser()
    if not path.is_file():
        if str(source).lower() not in BUNDLED_SCENARIOS:
            raise InputError(
                f"There is no scenario file {str(source)!r}.",
                hint=f"Give a YAML file, or one of {format_list(BUNDLED_SCENARIOS)}.",
            )
        path = BUNDLED_SCENARIOS[str(source).lower()]
    try:
        with path.open(encoding="utf-8-sig") as file:
            tree = parse_yaml(file.read(MAX_CHARACTERS + 1), str(source))
    except UnicodeError:
        raise InputError(
            "this is not UTF-8 text.", key=str(source), hint="Save the scenario as UTF-8."
        ) from None
    except OSError as error:
        raise InputError(f"{error.strerror}.", key=str(source)) from None
    if not isinstance(tree, dict):
        raise InputError(
            "a scenario is YAML with keys such as 'population'. To run on a table, name it there "
            "as 'file'.",
            key=str(source),
        )
    for key in [key for key in tree if "." in str(key)]:  # a file may use dotted keys too
        _apply_override(tree, key.split("."), tree.pop(key), Scenario)
    directory, sweep = path.absolute().parent, tree.get("sweep")

    def resolve_path(name: Any) -> Any:
        """Resolve `name` against the scenario's directory, unless it is not a file name."""
        is_file = isinstance(name, str) and name.strip().lower() not in LEARNERS and name[:1] != "<"
        is_file = is_file and not is_number(name) and name.lower() not in BOOLEAN_WORDS
        return str(directory / Path(name).expanduser()) if is_file else name

    decision_maker = tree.get("decision_maker")
    scorers = decision_maker.get("scorers") if isinstance(decision_maker, dict) else None
    scorer_paths = (
        [(*SCORERS_KEY.split("."), name) for name in scorers] if isinstance(scorers, dict) else []
    )
    for keys in [
        *(key.split(".") for key in FILE_KEYS),
        *scorer_paths,
        *((*keys, "scorer") for keys in scorer_paths),
    ]:
        section: Any = tree
        for key in keys[:-1]:
            section = section.get(key) if isinstance(section, dict) else None
        if isinstance(section, dict) and keys[-1] in section:
            section[keys[-1]] = resolve_path(section[keys[-1]])
        if isinstance(sweep, dict) and isinstance(sweep.get(key := ".".join(map(str, keys))), list):
            sweep[key] = list(map(resolve_path, sweep[key]))
    return tree


def _copy_as_dicts(value: Any, drop_dataset_defaults: bool = False) -> Any:
    """Copy the models and mappings in `value` as nested dicts, so that overrides modify no input.

    With `drop_dataset_defaults`, omit what a data set supplied, so that another can supply its own.
    """
    if isinstance(value, BaseModel):
        dataset = drop_dataset_defaults and getattr(value, "dataset", None)
        dataset_defaults = vars(type(value)(dataset=dataset)) | {"dataset": None} if dataset else {}
        explicit_values = {
            key: getattr(value, key)
            for key in type(value).model_fields
            if key in value.model_fields_set
        }
        value = {
            field: field_value
            for field, field_value in explicit_values.items()
            if field not in dataset_defaults
            or field == "data"
            or field_value != dataset_defaults[field]
        }
    if isinstance(value, Mapping):
        return {key: _copy_as_dicts(child, drop_dataset_defaults) for key, child in value.items()}
    return value


def _apply_override(tree: dict[str, Any], path: list[str], value: Any, section: Any) -> None:
    """Set the key at `path` in `tree`, whose schema is `section` or None.

    A dict is merged into a section. Any other `value`, such as a prior, replaces the old one.
    """
    key, *subpath = path
    if key in DOTTED_NAME_KEYS and subpath:
        subpath = [".".join(subpath)]
    if key == "mutable" and subpath and section:  # one feature's limit leaves the others mutable
        dataset = DATASETS.get(str(tree.get("dataset")).strip().lower())
        tree[key] = normalise_features(tree.get(key) or (dataset.defaults[key] if dataset else []))
        subpath[0] = next(
            (name for name in tree[key] if casefold_name(name) == casefold_name(subpath[0])),
            subpath[0],
        )
    field = section.model_fields.get(key) if section else None
    subsection = find_section_class(field.annotation) if field else None
    if not subpath and not (subsection and isinstance(value, dict)):
        tree[key] = value
        return
    if subsection and not isinstance(tree.get(key), dict | None):
        tree[key] = subsection.expand_shorthand(tree[key])
    if not isinstance(tree.get(key), dict):
        tree[key] = {}
    if subpath:
        _apply_override(tree[key], subpath, value, subsection)
    else:
        for name, child in value.items():
            _apply_override(tree[key], [name], child, subsection)
