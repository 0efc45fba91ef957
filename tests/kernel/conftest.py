"""Fixtures for the tests that run inside the kernel lab's guest. A boot is expensive, so they share one subnet."""

import os
from pathlib import Path

import pytest

from lab.kernel.guest import Firmware, KernelLog
from lab.kernel.subnet import Subnet

if not Path("/dev/vhca").exists():  # outside the guest, these tests would start an SM on a real port
    pytest.exit("tests/kernel runs only in the kernel lab: use `python3 dev.py kernel-test`")

HOST_NAMES = os.environ["KERNEL_LAB_HOSTS"].split()


@pytest.fixture(scope="session")
def kernel_log():
    return KernelLog()


@pytest.fixture(scope="session")
def firmware(kernel_log):
    return Firmware(os.environ["KERNEL_LAB_FABRIC"], HOST_NAMES)


@pytest.fixture(scope="session")
def shared_subnet(firmware):
    subnet = Subnet(HOST_NAMES, os.environ["KERNEL_LAB_SM"])
    subnet.start_sm(subnet.first).wait_for_log("SUBNET UP")
    subnet.wait_for_master(subnet.first)
    return subnet


@pytest.fixture
def subnet(shared_subnet, firmware, kernel_log, request):
    """A subnet with one SM. The test fails if the SA refuses a join, or if the kernel logs a warning."""
    yield shared_subnet
    refused_joins = firmware.pop_refused_joins()
    assert kernel_log.pop_warnings() == []
    if not request.node.get_closest_marker("sends_invalid_joins"):
        assert refused_joins == []
