"""Setup for all tests: seeded Hypothesis, private state directories, and the reference tool fixtures."""

import os
import sys

import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = ["tests.support.etcd", "tests.support.ibsim"]
collect_ignore = ["kernel"]  # these run inside a guest: `dev.py kernel-test`

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    max_examples=30,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.register_profile("thorough", settings.get_profile("quick"), derandomize=False, max_examples=1000)
settings.load_profile("quick")  # override with: pytest --hypothesis-profile thorough

SYSTEM_PATHS = ("/var/cache/opensm", "/etc/opensm", "/var/log")
FILE_EVENTS = {"open", "os.mkdir", "os.remove", "os.rename"}


def reject_system_paths(event, arguments):
    """Fail a test that accesses SYSTEM_PATHS: the test machine may be managing a real fabric."""
    if event in FILE_EVENTS and str(arguments[0]).startswith(SYSTEM_PATHS):
        if event == "open" and not os.path.exists(arguments[0]) and not arguments[2] & os.O_CREAT:  # noqa: PTH110
            return
        pytest.fail(f"Test accessed the system path {arguments[0]}")


sys.addaudithook(reject_system_paths)


@pytest.fixture(autouse=True)
def private_directories(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("osm")
    monkeypatch.setenv("OSM_CACHE_DIR", str(directory))
    monkeypatch.setenv("OSM_TMP_DIR", str(directory))
