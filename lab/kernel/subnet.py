"""The guest's subnet: its hosts, and the SM processes on them."""

import os
import re
import signal
import subprocess
import time
from contextlib import closing
from itertools import count
from pathlib import Path

from lab.kernel.guest import LOG_DIRECTORY, Host, wait_until
from lab.kernel.rdma_cm import CmId

CONFIG_PATH = Path("/run/opensm.conf")
PARTITIONS_PATH = Path("/run/partitions.conf")
DEFAULT_PARTITION = "Default=0x7fff, ipoib : ALL=full;\n"
BROADCAST_MGID = "ff12:401b:ffff::ffff:ffff"
M_KEY = 0x1234_5678_9ABC
CONFIG = f"""partition_config_file {PARTITIONS_PATH}
sminfo_polling_timeout 1000
force_log_flush TRUE
m_key {M_KEY:#x}
m_key_protection_level 2
"""
COMMANDS = {"ibweave": ["ibweave", "run"], "opensm": ["opensm"]}
IS_SM = 0x2
IDLE_INTERVAL_S = 0.5
MAX_IDLE_TICKS = 3  # of 10 ms


class SmProcess:
    _serial_numbers = count(1)

    def __init__(self, name: str, host: Host, priority: int, environment: dict[str, str]) -> None:
        self.host = host
        self._log_path = LOG_DIRECTORY / f"sm{next(self._serial_numbers)}-{name}-{host.name}.log"
        self._log_path.touch()
        options = ["-F", CONFIG_PATH, "-g", host.guid, "-p", str(priority), "-f", self._log_path]
        state_directory = Path(f"/run/state-{host.name}")
        state_directory.mkdir(exist_ok=True)
        directories = dict.fromkeys(("OSM_CACHE_DIR", "OSM_TMP_DIR"), str(state_directory))
        with self._log_path.with_suffix(".out").open("w") as output:
            self.process = subprocess.Popen(
                [*COMMANDS[name], *options], env=os.environ | directories | environment, stdout=output, stderr=output
            )

    def read_log(self) -> str:
        return self._log_path.read_text()

    def wait_for_log(self, text: str) -> None:
        def is_logged() -> bool:
            assert self.process.poll() is None, f"the SM exited with {self.process.returncode}: see {self._log_path}"
            return text in self.read_log()

        wait_until(f"{text!r} in {self._log_path}", is_logged, timeout_s=120, poll_s=0.2)

    def wait_until_idle(self) -> None:
        """ibweave loads its API and routing code after it starts, which would delay the guest's only CPU."""

        def read_cpu_ticks() -> int:
            return sum(map(int, Path(f"/proc/{self.process.pid}/stat").read_text().split()[13:15]))

        def is_idle() -> bool:
            initial_ticks = read_cpu_ticks()
            time.sleep(IDLE_INTERVAL_S)
            return read_cpu_ticks() - initial_ticks <= MAX_IDLE_TICKS

        wait_until("the SM is idle", is_idle, timeout_s=120)


class Subnet:
    def __init__(self, host_names: list[str], sm_name: str) -> None:
        self.hosts = [Host(index, name) for index, name in enumerate(host_names)]
        self.first, self.last = self.hosts[0], self.hosts[-1]
        self.sm_name = sm_name  # the SM under test
        self.sms: dict[Host, SmProcess] = {}
        CONFIG_PATH.write_text(CONFIG)
        PARTITIONS_PATH.write_text(DEFAULT_PARTITION)

    @property
    def master(self) -> SmProcess:
        """The running SM at the hosts' MasterSMLID."""
        return next(sm for host, sm in self.sms.items() if self.has_master(host))

    def get_other_host(self, host: Host) -> Host:
        return self.last if host is self.first else self.first

    def start_sm(self, host: Host, name: str = "", priority: int = 1, **environment: str) -> SmProcess:
        self.sms[host] = SmProcess(name or self.sm_name, host, priority, environment)
        return self.sms[host]

    def stop_sm(self, host: Host, signal_number: int = signal.SIGTERM) -> int:
        """Return the SM's exit status."""
        process = self.sms.pop(host).process
        process.send_signal(signal_number)
        return process.wait(60)

    def reload_partitions(self, extra_lines: str) -> None:
        PARTITIONS_PATH.write_text(DEFAULT_PARTITION + extra_lines)
        self.master.process.send_signal(signal.SIGHUP)

    def has_master(self, master: Host) -> bool:
        return all(host.read_attribute("sm_lid") == master.read_attribute("lid") for host in self.hosts)

    def advertises_sm(self, host: Host) -> bool:
        return bool(int(host.read_attribute("cap_mask"), 16) & IS_SM)

    def wait_for_master(self, master: Host) -> None:
        """Wait until every kernel has `master` as its SM, and has joined the broadcast group there."""

        def have_all_joined() -> bool:
            records = self.last.run_saquery(f"MCMR --mgid {BROADCAST_MGID}", check=False).stdout
            return len(re.findall(r"JoinState\.+0x1", records)) == len(self.hosts)

        wait_until(f"{master.name} is master", lambda: self.has_master(master), timeout_s=120)
        wait_until("every host has a carrier", lambda: all(host.has_carrier() for host in self.hosts))
        wait_until("every host has joined", have_all_joined, poll_s=0.2)

    def assert_new_traffic_flows(self) -> None:
        """Check address resolution, path queries and delivery, with nothing cached."""
        for host in self.hosts:
            host.run_ip("neighbour flush all")
        # First: the fabric preempts the sender, so rdma_cm would miss its own ARP reply and wait for a timeout.
        assert self.last.can_ping(self.first.ipv4), "no IPv4 echo reply"
        assert self.first.can_ping(self.last.ipv6), "no IPv6 echo reply"
        with closing(CmId(self.last)) as cm_id:
            cm_id.resolve_route(self.first.ipv4)
