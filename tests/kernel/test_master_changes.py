"""Restart, failover and migration, under a continuous ping. Each test starts and ends with one SM."""

import os
import shutil
import signal
import time
from pathlib import Path

from lab.kernel.guest import assert_no_ping_lost

COLD_COMPILE_S = 1.0


def wait_until_settled(subnet, sm):
    sm.wait_for_log("SUBNET UP")
    subnet.wait_for_master(sm.host)
    sm.wait_until_idle()


def replace_master_with_opensm(subnet):
    """Leave only OpenSM and its state files, as on a fabric that has never run ibweave."""
    host = subnet.master.host
    subnet.stop_sm(host)
    for state_directory in Path("/run").glob("state-*"):
        shutil.rmtree(state_directory)
    opensm = subnet.start_sm(host, "opensm")
    wait_until_settled(subnet, opensm)
    subnet.assert_new_traffic_flows()
    return opensm


def test_restart_loses_no_ping(subnet):
    host = subnet.master.host
    with assert_no_ping_lost(subnet.first, subnet.last):
        assert subnet.stop_sm(host) == 0
        wait_until_settled(subnet, subnet.start_sm(host))
    subnet.assert_new_traffic_flows()


def test_failover_loses_no_ping(subnet):
    master = subnet.master
    with assert_no_ping_lost(subnet.first, subnet.last):
        standby = subnet.start_sm(subnet.get_other_host(master.host), priority=0)
        standby.wait_for_log("STANDBY")
        standby.wait_until_idle()
        assert subnet.has_master(master.host)
        subnet.stop_sm(master.host, signal.SIGKILL)
        wait_until_settled(subnet, standby)
    subnet.assert_new_traffic_flows()


def test_first_start_on_the_port_of_opensm_loses_no_ping(subnet):
    host = replace_master_with_opensm(subnet).host
    with assert_no_ping_lost(subnet.first, subnet.last):
        subnet.stop_sm(host)
        wait_until_settled(subnet, subnet.start_sm(host))
    subnet.assert_new_traffic_flows()


def test_handover_from_opensm_with_an_empty_compile_cache_loses_no_ping(subnet):
    """A full compilation takes many minutes under emulation, so the cache is filled once compilation is under way."""
    opensm = replace_master_with_opensm(subnet)
    host = subnet.get_other_host(opensm.host)
    empty_cache, cache_link = Path("/run/empty-cache"), Path("/run/cache")
    empty_cache.mkdir()
    cache_link.symlink_to(empty_cache)
    with assert_no_ping_lost(subnet.first, subnet.last):
        successor = subnet.start_sm(host, priority=10, NUMBA_CACHE_DIR=str(cache_link))
        if subnet.sm_name == "ibweave":
            successor.wait_for_log("Compiling the routing code")
            time.sleep(COLD_COMPILE_S)
            assert not subnet.advertises_sm(host)
            assert subnet.has_master(opensm.host)
            subnet.assert_new_traffic_flows()  # OpenSM's SA still answers
            new_link = cache_link.with_suffix(".new")
            new_link.symlink_to(os.environ["NUMBA_CACHE_DIR"])
            new_link.replace(cache_link)
        wait_until_settled(subnet, successor)
        subnet.stop_sm(opensm.host)
    subnet.assert_new_traffic_flows()
