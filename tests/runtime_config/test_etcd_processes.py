"""Real `ibweave run --store etcd://...` processes on ibsim, beside a real etcd cluster."""

import signal
import threading
from contextlib import closing
from http.client import HTTPConnection
from itertools import count

import pytest

from ibweave.api.client import ApiClient
from ibweave.api.socket_path import connect_unix_socket
from ibweave.util.errors import OperatorError
from lab.harness import IBWEAVE
from tests.api.support import start_simulated_sm

OPEN_PKEYS = {0xFFFF}
TENANT_PKEYS = {0x7FFF, 0x8020}
FIRST_ABSENT_GUID = 0x7700_0000_0000_0000


class Site:
    """A fabric with an open default partition, and SMs that keep their state directories across restarts."""

    def __init__(self, lab, etcd, key_prefix):
        self.lab, self.store_flags = lab, ("--store", etcd.url, "--store_prefix", key_prefix)

    def start_sm(self, host, *flags, uses_etcd=True, expected_line="SUBNET UP"):
        directory = self.lab.directory / host
        directory.mkdir(exist_ok=True)
        (directory / "partitions.conf").write_text("Default=0x7fff, ipoib: ALL=full;\n")
        store_flags = self.store_flags if uses_etcd else ()
        sm = self.lab.start_ibweave(*store_flags, *flags, host=host, directory=directory)
        sm.wait_for_line(expected_line)
        sm.client = ApiClient(sm.wait_until(lambda: next(directory.glob("*.sock"), None), "API socket"))
        sm.wait_until(lambda: is_responding(sm.client), "API")
        return sm

    def read_pkeys(self, host):
        words = self.lab.run("smpquery", "-D", "pkeys", "0", host=host).stdout.split()
        return {int(word, 16) for word in words if word.startswith("0x")} - {0}

    def add_members(self, sm, *members):
        sm.client.post("/v1/partitions/0x20/add", members=members)


def is_responding(client):
    try:
        return client.get("/v1/status")
    except OperatorError:
        return False


def get_change_status(sm):
    """Return the HTTP status of a request to add host6."""
    with closing(HTTPConnection("localhost")) as connection:
        connection.sock = connect_unix_socket(sm.client.socket_path, 60)
        connection.request("POST", "/v1/partitions/0x20/add", '{"members": ["host6"]}')
        return connection.getresponse().status


def get_member_guids(sm):
    return {int(member["guid"], 16) for member in sm.client.get("/v1/partitions/0x20")["members"]}


@pytest.fixture
def deployment(start_lab, etcd, key_prefix):
    return Site(start_lab("fattree2 4"), etcd, key_prefix)


def test_killing_the_etcd_leader_and_then_the_master_loses_no_acknowledged_change(deployment, etcd):
    master = deployment.start_sm("host0", "-p", "10")
    standby = deployment.start_sm("host2", "-p", "5", expected_line="Entering STANDBY")
    acknowledged, errors = [], []

    def add_members_until_failure():
        try:
            for guid in count(FIRST_ABSENT_GUID):
                deployment.add_members(master, hex(guid))
                acknowledged.append(guid)
        except OperatorError as error:
            errors.append(error)

    def wait_for_more_changes():
        expected_count = len(acknowledged) + 5
        master.wait_until(lambda: len(acknowledged) >= expected_count or errors, "acknowledgements")
        assert not errors

    writer = threading.Thread(target=add_members_until_failure, daemon=True)
    writer.start()
    wait_for_more_changes()
    etcd.kill_members(etcd.find_leader())
    wait_for_more_changes()
    master.stop(signal.SIGKILL)
    writer.join()
    standby.wait_for_line("SUBNET UP")
    assert get_member_guids(standby) >= set(acknowledged)

    standby.stop(signal.SIGKILL)
    etcd.kill_members()
    etcd.start_members()
    new_sm = deployment.start_sm("host3")
    new_sm.wait_until(lambda: len(new_sm.client.get("/v1/partitions")) > 1, "tenant")
    assert get_member_guids(new_sm) >= set(acknowledged)


def test_a_stale_sm_that_starts_alone_preserves_isolation_and_gets_the_current_state(deployment, etcd):
    deployment.start_sm("host0").stop()  # it never meets the other SM, so only etcd can tell that it is stale
    current_sm = deployment.start_sm("host2")
    deployment.add_members(current_sm, "host4", "host5")
    current_sm.stop(signal.SIGKILL)
    etcd.kill_members()

    stale_sm = deployment.start_sm("host0", "-p", "10")
    assert deployment.read_pkeys("host4") == TENANT_PKEYS
    assert not deployment.lab.check_fabric().faults
    assert "PathRecord" in deployment.lab.run("saquery", "--src-to-dst", "1:2").stdout
    stale_sm.wait_until(lambda: "IW715" in stale_sm.log, "outage alarm")
    assert get_change_status(stale_sm) == 503
    assert deployment.read_pkeys("host4") == TENANT_PKEYS

    etcd.start_members()
    stale_sm.wait_for_line("Cleared IW715")
    assert len(get_member_guids(stale_sm)) == 2
    stale_sm.client.post("/v1/partitions/0x20/remove", members=["host5"])
    assert [deployment.read_pkeys(host) for host in ("host4", "host5", "host6")] == [
        TENANT_PKEYS,
        OPEN_PKEYS,
        OPEN_PKEYS,
    ]


def test_a_wiped_cluster_preserves_isolation(deployment, etcd):
    deployment.start_sm("host0").stop()
    current_sm = deployment.start_sm("host2")
    deployment.add_members(current_sm, "host4", "host5")
    current_sm.stop(signal.SIGKILL)
    etcd.restore(None)

    stale_sm = deployment.start_sm("host0", "-p", "10")
    stale_sm.wait_until(lambda: "IW717" in stale_sm.log, "alarm")
    stale_sm.wait_until_idle(0.5)
    assert deployment.read_pkeys("host4") == TENANT_PKEYS

    deployment.start_sm("host2", expected_line="Entering STANDBY")
    stale_sm.wait_for_line("Cleared IW717")
    assert len(get_member_guids(stale_sm)) == 2
    assert deployment.read_pkeys("host4") == TENANT_PKEYS


def test_the_operator_can_accept_a_stale_copy_after_a_wipe(deployment, etcd):
    deployment.start_sm("host0").stop()
    current_sm = deployment.start_sm("host2")
    deployment.add_members(current_sm, "host4")
    current_sm.stop(signal.SIGKILL)
    etcd.restore(None)

    stale_sm = deployment.start_sm("host0")
    stale_sm.wait_until(lambda: "IW717" in stale_sm.log, "alarm")
    assert deployment.read_pkeys("host4") == TENANT_PKEYS
    stale_sm.client.post("/v1/peers/forget")
    stale_sm.wait_for_line("Cleared IW717")
    stale_sm.wait_until(lambda: deployment.read_pkeys("host4") == OPEN_PKEYS, "released P_Keys")


def test_a_dry_run_and_a_simulation_write_nothing_to_etcd(deployment, etcd, key_prefix, tmp_path):
    sm = deployment.start_sm("host0", uses_etcd=False)
    deployment.add_members(sm, "host4", "host5")
    sm.stop()
    flags = "-F", sm.directory / "opensm.conf", *deployment.store_flags
    deployment.lab.run("env", f"OSM_CACHE_DIR={sm.directory}", IBWEAVE, "run", "--dry-run", *flags, host="host0")
    simulation = start_simulated_sm(tmp_path, *deployment.store_flags)
    try:
        simulation.wait_for_line("SUBNET UP")
        client = ApiClient(tmp_path / "sim.sock")
        simulation.wait_until(lambda: is_responding(client), "API")
        client.post("/v1/partitions/0x20/add", members=["host1"])
    finally:
        simulation.kill()
    assert etcd.list_keys(key_prefix) == []
