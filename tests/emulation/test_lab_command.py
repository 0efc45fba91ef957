"""`ibweave lab` with real namespaces, and the real ping."""

import fcntl
import os
import pty
import re
import shlex
import shutil
import signal
import subprocess
import sys
import termios
from pathlib import Path

import pytest
from click.testing import CliRunner

from ibweave.cli import main
from lab.harness import IBWEAVE
from tests.ipoib.test_interface import TENANTS

TRANSFER = Path(__file__).with_name("transfer.py")


@pytest.fixture(scope="module")
def namespaces():
    probe = "unshare", "-rnmpf", "--mount-proc", "ip", "tuntap", "add", "mode", "tun"
    if not all(map(shutil.which, ("unshare", "ip", "ping"))) or subprocess.run(probe, capture_output=True).returncode:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("Needs ping, ip, TUN and user namespaces")


@pytest.fixture
def lab(namespaces, tmp_path):
    """The command line prefix, with a configuration that does not depend on this machine's files."""
    (tmp_path / "opensm.conf").write_text(f"partition_config_file {tmp_path}/partitions.conf\n")
    return [IBWEAVE, "lab", "-F", tmp_path / "opensm.conf"]


def run_command(*command):
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120)


def run_script(lab, fabric, text, *flags):
    result = run_command(*lab, fabric, *flags, "--", "sh", "-ec", text)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def test_ping_over_ipv4_and_ipv6_fails_after_lft_corruption(lab):
    result = run_script(
        lab,
        "line 5",
        """
        ping -4 -c1 -w9 -s 5000 host4; ping -6 -c1 -w9 host4
        on host4 ping -4 -c1 -w9 -M do -s 2016 host1
        fabric spoil sw2:1 host4
        ping -4 -c1 -W0.3 host4 && exit 1
        fabric route host0 host4
        """,
    )
    assert re.search(r'LID \d+ .*dropped at "host2"', result.stdout)


def test_transfer_completes_across_link_failure_and_sm_failover(lab):
    find_link_command = r"""fabric route host0 host15 | sed -nE '3s/^"([^"]*)" \S+ port ([0-9]+).*/\1:\2/p'"""
    fault_commands = f"fabric unlink $({find_link_command}) && sleep 0.5 && fabric kill && fabric start host7"
    transfer = shlex.join([sys.executable, str(TRANSFER), "host15", "100", fault_commands])
    hosts = [f"--host=host{number}" for number in (0, 3, 15)]
    result = run_script(lab, "fattree3 4", f"{transfer}; ping -c1 -w9 host3", *hosts)
    assert int(re.search(r"(\d+) MB intact", result.stdout)[1]) >= 100
    assert re.search(r"(?s)IW201 .*core.*(?i:rerout).*\[host7\] SUBNET UP", result.stderr)


MULTICAST_LISTENER_SOURCE = """
import socket, subprocess, sys
listener = socket.socket(type=socket.SOCK_DGRAM)
listener.bind(("", 7000))
listener.setsockopt(0, socket.IP_ADD_MEMBERSHIP, socket.inet_aton("239.1.2.3") + socket.inet_aton("10.0.0.1"))
subprocess.Popen(["on", "host1", sys.executable, "-c", '''
import socket, time
sender = socket.socket(type=socket.SOCK_DGRAM)
sender.bind(("10.0.0.2", 0))
while sender.sendto(b"datagram", ("239.1.2.3", 7000)):
    time.sleep(0.05)
'''])
listener.settimeout(20)
print(listener.recv(9))
"""


def test_added_groups_addresses_and_routes_take_effect(lab):
    result = run_script(
        lab,
        "pair",
        f"""
        {shlex.join([sys.executable, "-c", MULTICAST_LISTENER_SOURCE])}
        on host1 ip address add 10.0.7.7/16 dev ib0; on host1 ip address add 10.9.0.1/32 dev lo
        ip route add 10.9.0.0/16 via 10.0.7.7
        sleep 0.3; ping -c1 -w9 10.9.0.1
        """,
    )
    assert "datagram" in result.stdout


def test_fabric_command_prints_no_traceback_on_closed_pipe(lab):
    assert "BrokenPipeError" not in run_script(lab, "pair", "fabric hosts | true").stderr


def test_failed_ping_reports_partition_memberships(lab, tmp_path):
    (tmp_path / "tenants.conf").write_text(TENANTS)
    command = *lab, "star 7", "-P", tmp_path / "tenants.conf", "--ping"
    reachable = run_command(*command, "host4", "host5")
    assert (reachable.returncode, "bytes from 10.1.0.6" in reachable.stdout) == (0, True)
    unreachable = run_command(*command, "host2", "host3")
    assert (unreachable.returncode, "0 received" in unreachable.stdout) == (1, True)
    assert re.search(r'host3: .*"host2".* limited in 0x0010', unreachable.stderr)


def test_ping_succeeds_under_opensm(lab, start_lab):
    ping_commands = "ping -4 -c1 -w9 host4 && ping -6 -c1 -w9 host4"
    shim = f'exec "$@" -- sh -c "{ping_commands}"'  # the harness puts the fabric last
    external_lab = start_lab("line 5", server=["sh", "-c", shim, "sh", *lab, "--await-manager"])
    opensm = external_lab.start_opensm(host="host2")
    assert external_lab.server.popen.wait(60) == 0, external_lab.server.output
    assert external_lab.server.output.count("1 received") == 2
    assert "SUBNET UP" in opensm.log


def capture_host_state():
    return run_command("ip", "-o", "link").stdout, Path("/etc/hosts").read_text(), Path("/run/ibweave/console").exists()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_signal_terminates_all_processes_and_leaves_host_unchanged(lab, signal_number):
    before = capture_host_state()
    signal_ignoring_script = "trap '' INT TERM HUP; on host1 setsid sleep 100 & echo ready; sleep 100"
    with subprocess.Popen([*lab, "pair", "--", "sh", "-c", signal_ignoring_script], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        assert capture_host_state() == before
        process.send_signal(signal_number)
        process.communicate(timeout=30)  # the pipe stays open while any of the lab's processes runs
    assert process.returncode == (-signal_number if signal_number == signal.SIGKILL else 128 + signal_number)


def test_lab_runs_unprivileged_and_returns_command_exit_status(lab):
    # root needs CAP_SETFCAP to map UID 0
    drop_capabilities = ["setpriv", "--bounding-set=-all,+setfcap"] if os.geteuid() == 0 else []
    result = run_command(
        *drop_capabilities, *lab, "pair", "--", "sh", "-c", "ping -4 -c1 -w9 host1 && cat /proc/self/uid_map && exit 7"
    )
    assert result.returncode == 7, result.stderr
    assert result.stdout.split()[-3:] == ["0", str(os.geteuid()), "1"]


def test_missing_tun_device_is_reported_before_bring_up(lab):
    result = run_command("unshare", "-rm", "sh", "-c", 'mount -t tmpfs none /dev/net && exec "$@"', "sh", *lab, "pair")
    assert result.returncode == 1
    assert result.stderr.startswith("Error: Cannot set up the lab (/dev/net/tun: No such file")


def test_shell_has_job_control(lab):
    master_fd, slave_fd = pty.openpty()
    terminal = dict.fromkeys(("stdin", "stdout", "stderr"), slave_fd)
    with subprocess.Popen(
        [*lab, "pair"],
        env=os.environ | {"SHELL": "/bin/sh"},
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        **terminal,
    ) as process:
        output = b""
        for prompt, keystrokes in (
            ("fabric help", "ping -4 host1\n"),
            ("bytes from", "\x03"),
            ("loss", "exit 3\n"),
        ):
            while prompt.encode() not in output:
                output += os.read(master_fd, 4096)
            os.write(master_fd, keystrokes.encode())
        assert process.wait(30) == 3
    os.close(master_fd)
    os.close(slave_fd)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--ping host0 hots1", "host1"),
        ("--ping host0 host0", "different"),
        ("--ping host0 host1 -- true", "either --ping"),
        ("--host sw0", '"sw0"'),
        ("-P missing.conf", "missing.conf"),
    ],
)
def test_invalid_arguments_are_reported_before_startup(arguments, message):
    result = CliRunner().invoke(main, ["lab", "line 2", "-F", os.devnull, *arguments.split()])
    assert result.exit_code in (1, 2)
    assert message in result.output
