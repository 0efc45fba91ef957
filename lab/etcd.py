"""A real etcd cluster on loopback, whose members can be killed, restarted, wiped and restored."""

import os
import shutil
import socket
from base64 import b64decode, b64encode
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import httpx2

from lab.process import Process

START_TIMEOUT_S = 60.0
HOST = "127.0.0.1"


def find_free_ports(port_count: int) -> list[int]:
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(port_count)]
        return [listener.getsockname()[1] for listener in listeners]


class EtcdCluster:
    """With `tls_flags`, members serve their clients by HTTPS, and `request` is unavailable."""

    def __init__(self, executable: Path, directory: Path, member_count: int = 3, tls_flags: Sequence[str] = ()) -> None:
        self._executable, self._directory, self._tls_flags = executable, directory, tls_flags
        ports = find_free_ports(2 * member_count)
        self.endpoints = [f"{HOST}:{port}" for port in ports[:member_count]]
        self._peer_urls = [f"http://{HOST}:{port}" for port in ports[member_count:]]
        self.members: dict[int, Process] = {}  # the running ones, by index

    def __enter__(self) -> Self:
        try:
            self.start_members()
        except BaseException:
            self.kill_members()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.kill_members()

    @property
    def url(self) -> str:
        return f"etcd://{','.join(self.endpoints)}"

    def start_members(self) -> None:
        """Start every member that is not running, and wait until each serves clients."""
        started = {
            index: self._spawn_member(index) for index in range(len(self.endpoints)) if index not in self.members
        }
        self.members |= started
        for member in started.values():
            member.wait_for_line("ready to serve client requests")

    def kill_members(self, *indexes: int) -> None:
        """Send SIGKILL to these members, or by default to all."""
        for index in indexes or list(self.members):
            self.members.pop(index).kill()

    def find_leader(self) -> int:
        statuses = {index: self.request("maintenance/status", {}, index) for index in self.members}
        return next(index for index, status in statuses.items() if status["leader"] == status["header"]["member_id"])

    def back_up(self, backup_directory: Path) -> None:
        self.kill_members()
        shutil.copytree(self._directory / "data", backup_directory)
        self.start_members()

    def restore(self, backup_directory: Path | None) -> None:
        """Restart from a backup, or for None with no data."""
        self.kill_members()
        shutil.rmtree(self._directory / "data")
        if backup_directory:
            shutil.copytree(backup_directory, self._directory / "data")
        self.start_members()

    def compact_history(self) -> None:
        revision = self.request("kv/range", {"key": "AA=="})["header"]["revision"]
        self.request("kv/compaction", {"revision": revision, "physical": True})

    def list_keys(self, prefix: str) -> list[str]:
        start, end = (b64encode(key.encode()).decode() for key in (prefix, f"{prefix}\x7f"))
        reply = self.request("kv/range", {"key": start, "range_end": end, "keys_only": True})
        return [b64decode(pair["key"]).decode() for pair in reply.get("kvs", ())]

    def request(self, method: str, body: dict[str, Any], index: int | None = None) -> Any:
        endpoint = self.endpoints[min(self.members) if index is None else index]
        response = httpx2.post(f"http://{endpoint}/v3/{method}", json=body, timeout=START_TIMEOUT_S, trust_env=False)
        return response.raise_for_status().json()

    def _spawn_member(self, index: int) -> Process:
        name = f"member{index}"
        client_url = f"{'https' if self._tls_flags else 'http'}://{self.endpoints[index]}"
        cluster = ",".join(f"member{peer_index}={url}" for peer_index, url in enumerate(self._peer_urls))
        command = [
            self._executable,
            f"--name={name}",
            f"--data-dir={self._directory / 'data' / name}",
            f"--listen-client-urls={client_url}",
            f"--advertise-client-urls={client_url}",
            f"--listen-peer-urls={self._peer_urls[index]}",
            f"--initial-advertise-peer-urls={self._peer_urls[index]}",
            f"--initial-cluster={cluster}",
            *self._tls_flags,
        ]
        for directory in (name, "data"):
            (self._directory / directory).mkdir(parents=True, exist_ok=True)
        return Process(command, self._directory / name, {"PATH": os.environ["PATH"]}, START_TIMEOUT_S)
