"""Tests that the API reference is complete, and that its docstrings match the signatures."""

import inspect
import pkgutil
import re
import runpy

import pytest
from builders import ROOT
from numpydoc.validate import validate

import fairveil

# numpydoc's codes for a missing docstring, and for missing, unknown and misordered parameters.
ERROR_CODES = {"GL08", "PR01", "PR02", "PR03"}
CONFIG = runpy.run_path(str(ROOT / "docs/conf.py"))
PUBLIC_MEMBERS, RETURNED_CLASSES = CONFIG["PUBLIC_MEMBERS"], CONFIG["RETURNED_CLASSES"]


def list_reference_paths():
    """Return the import path of each function and class that `docs/api.md` lists."""
    page = (ROOT / "docs/api.md").read_text("utf-8")
    return [
        f"{module}.{name}"
        for module, block in re.findall(r"currentmodule:: (\S+)(.*?)```", page, re.DOTALL)
        for name in re.findall(r"^ +(\w+)$", block, re.MULTILINE)
    ]


def list_parameter_errors(path):
    """Return numpydoc's messages with one of `ERROR_CODES` for the object at `path`."""
    return [message for code, message in validate(path)["errors"] if code in ERROR_CODES]


REFERENCE_PATHS = list_reference_paths()


def test_reference_lists_every_public_name_once():
    expected = [f"fairveil.{name}" for name in fairveil.__all__]
    expected.append("fairveil.simulation.applicants.Applicants")
    assert sorted(REFERENCE_PATHS) == sorted(expected)


def test_every_class_has_a_list_of_public_members():
    objects = map(pkgutil.resolve_name, REFERENCE_PATHS)
    assert {item.__name__ for item in objects if inspect.isclass(item)} == set(PUBLIC_MEMBERS)


@pytest.mark.parametrize("path", REFERENCE_PATHS)
def test_docstrings_document_exactly_the_parameters(path):
    name = path.rpartition(".")[2]
    member_paths = [f"{path}.{member}" for member in PUBLIC_MEMBERS.get(name, "").split()]
    paths = member_paths if name in RETURNED_CLASSES else [path, *member_paths]
    errors = {item: list_parameter_errors(item) for item in paths}
    assert {item: messages for item, messages in errors.items() if messages} == {}
