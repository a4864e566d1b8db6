"""What pyproject.toml allows. `.ci/lowest` runs all tests at its lower bounds."""

import runpy
import sys
from typing import Generic, TypeVar

import pytest
from packaging.requirements import Requirement
from support import PROJECT

from dg_aot.tables.reader import read_toml


def requirements():
    document = read_toml(PROJECT / "pyproject.toml")
    project = document.get("project")
    lists = {"": project["dependencies"], "build": document.get("build-system")["requires"]}
    lists |= project["optional-dependencies"]
    return [(extra, Requirement(text)) for extra, texts in lists.items() for text in texts]


def test_every_requirement_has_a_lower_bound():
    for _, requirement in requirements():
        assert {">=", "=="} & {part.operator for part in requirement.specifier}, requirement


@pytest.mark.parametrize(
    ("name", "version"),
    [
        ("typer", "0.12.5"),  # with a recent click, commands print the version and exit with 0
        ("typer", "0.15.3"),  # with a recent click, --help fails
        ("typer", "0.16.1"),  # with click 8.3, a missing argument is passed as None
        ("nvidia-cuda-nvrtc-cu12", "12.4.127"),  # kernels spill
        ("torch", "2.9.1"),  # it has no grouped_mm
        ("filelock", "3.29.0"),  # cannot be kept from soft locks, where there is no flock
    ],
)
def test_releases_that_do_not_work_are_excluded(name, version):
    allowed = [r.specifier.contains(version) for _, r in requirements() if r.name == name]
    assert allowed and not any(allowed)


def test_numpy_comes_along_since_torch_warns_without_it():
    assert ("", "numpy") in [(extra, requirement.name) for extra, requirement in requirements()]


def test_the_hook_loads_whatever_type_parameters_its_base_has(monkeypatch):
    class Base(Generic[TypeVar("Config"), TypeVar("Manager")]):
        """As in hatchling 1.32.3."""

    interface = pytest.importorskip("hatchling.builders.hooks.plugin.interface")
    monkeypatch.setattr(interface, "BuildHookInterface", Base)
    monkeypatch.setattr(sys, "path", sys.path[:])
    assert issubclass(runpy.run_path(str(PROJECT / "hatch_build.py"))["CompileTables"], Base)
