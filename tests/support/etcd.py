"""Fixtures for tests against a real etcd cluster of three members."""

import pytest

from lab.etcd import EtcdCluster


@pytest.fixture(scope="module")
def module_etcd(reference_tools, tmp_path_factory):
    with EtcdCluster(reference_tools.etcd, tmp_path_factory.mktemp("etcd")) as cluster:
        yield cluster


@pytest.fixture
def etcd(module_etcd):
    """A module's tests share the cluster, so each uses its own `key_prefix`."""
    module_etcd.start_members()
    return module_etcd


@pytest.fixture
def key_prefix(request):
    return f"/{request.node.name}"
