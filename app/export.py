"""The `fairveil export` command, which writes a bundled scenario's table and model as files."""

from pathlib import Path

from fairveil.mechanisms.errors import InputError
from fairveil.scenarios.datasets import DATASETS
from fairveil.scenarios.loader import BUNDLED_SCENARIOS, load_scenario
from fairveil.scenarios.names import resolve_name


def export_inputs(name: str, output_directory: Path, overwrite: bool) -> list[Path]:
    """Write the data set and any model file of the bundled scenario `name`. Return their paths."""
    path = BUNDLED_SCENARIOS[resolve_name(name, BUNDLED_SCENARIOS, "export", "bundled scenario")]
    scenario = load_scenario(path)
    dataset, scorer = scenario.population.dataset, scenario.decision_maker.scorer
    if not dataset:
        raise InputError(f"{name!r} has Gaussian groups, and no table to write.", key="export")
    table = DATASETS[dataset].read().to_csv(index=False, lineterminator="\n")
    contents = {output_directory / f"{dataset}.csv": table.encode()}
    if isinstance(scorer, Path):
        contents[output_directory / scorer.name] = scorer.read_bytes()
    if not overwrite and (existing_paths := [path for path in contents if path.exists()]):
        raise InputError(
            f"{existing_paths[0]} exists.",
            hint="Choose another directory with --out, or pass --overwrite.",
        )
    output_directory.mkdir(parents=True, exist_ok=True)
    for path, content in contents.items():
        path.write_bytes(content)
    return list(contents)
