"""Fixtures for tests that run real programs against ibsim."""

import os
from contextlib import ExitStack
from pathlib import Path

import pytest

from lab.harness import Lab
from lab.reference_tools import get_reference_tools


@pytest.fixture(scope="session")
def reference_tools():
    tools = get_reference_tools()
    if not tools.ready:
        abort_test = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        abort_test("The reference tools are missing. `python -m lab.reference_tools` fetches them.")
    return tools


def make_lab_factory(tmp_path_factory):
    """Yields start(fabric, **options), which takes a topology file, its text, a shape or a Fabric."""

    def start_lab(fabric, **options):
        directory = tmp_path_factory.mktemp("lab")
        if not isinstance(fabric, Path):
            (directory / "fabric.net").write_text(get_topology_text(fabric))
            fabric = directory / "fabric.net"
        return stack.enter_context(Lab(fabric, directory, **options))

    with ExitStack() as stack:
        yield start_lab


def get_topology_text(fabric):
    if isinstance(fabric, str) and "\n" in fabric:
        return fabric
    from ibweave.fabric.formats.writer import format_topology
    from ibweave.fabric.source import load_fabric

    return format_topology(load_fabric(fabric) if isinstance(fabric, str) else fabric)


@pytest.fixture
def start_lab(reference_tools, tmp_path_factory):
    yield from make_lab_factory(tmp_path_factory)


@pytest.fixture(scope="module")
def start_module_lab(reference_tools, tmp_path_factory):
    """For a fabric that all of a module's tests share."""
    yield from make_lab_factory(tmp_path_factory)
