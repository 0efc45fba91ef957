"""Jobs as store entries: `job/SLOT`, with a JSON value.

Keys are reused slots and not job names, because a store keeps a tombstone for each deleted key, and a scheduler never
reuses a name. Concurrent writes to one slot leave a job each. Jobs affect only speed, so none of this is a conflict.
"""

import json
from collections.abc import Iterable
from itertools import count
from typing import ClassVar, NamedTuple

from ibweave.routing.jobs.job import Flow, Job, Pattern
from ibweave.runtime_config.errors import ChangeRejectedError, JobNotFoundError
from ibweave.runtime_config.steps import Steps
from ibweave.runtime_config.store import Changes
from ibweave.runtime_config.table import Conflict

KIND = "job"
MAX_JOBS = 1024
MAX_TOTAL_BYTES = 4 << 20  # a port takes up to 21 bytes
DEFAULT_LIFETIME_S = 24 * 3600
MAX_LIFETIME_S = 366 * 24 * 3600


class JobEntry(NamedTuple):
    job: Job
    host_list: str
    added_at: float  # Unix time, because it outlives the process
    expires_at: float


class JobTable:
    kinds: ClassVar[tuple[str, ...]] = (KIND,)

    def __init__(self) -> None:
        self._entries: tuple[JobEntry, ...] = ()  # oldest first, with unique names
        self._slots: dict[str, dict[str, JobEntry]] = {}  # by key, then by stored value

    def list_entries(self, now: float) -> list[JobEntry]:
        """Return the jobs that have not expired, oldest first. Any thread may call it."""
        return [entry for entry in self._entries if entry.expires_at > now]

    def load_entry(self, key: str, values: frozenset[str | None]) -> None:
        if entries := {value: _decode_entry(value) for value in values if value is not None}:
            self._slots[key] = entries
        else:
            self._slots.pop(key, None)

    def resolve_entries(self) -> Steps[None]:
        yield from ()

    def publish_entries(self) -> bool:
        """Of two jobs with one name, the newer wins. Ties are broken by value, so that every SM agrees."""
        items = sorted((entry.added_at, value, entry) for slot in self._slots.values() for value, entry in slot.items())
        newest_entries = {entry.job.name: entry for _, _, entry in items}
        previous = self._entries
        self._entries = tuple(sorted(newest_entries.values(), key=lambda entry: (entry.added_at, entry.job.name)))
        return self._entries != previous

    def get_conflicts(self) -> Iterable[Conflict]:
        return ()

    def encode_addition(self, job: Job, host_list: str, lifetime_s: float, now: float) -> Changes:
        """Replace any job of the same name. An identical job keeps its position, and only gets a new expiry."""
        entries = self.list_entries(now)
        added_at = next((entry.added_at for entry in entries if entry.job == job), now)
        value = _encode_entry(JobEntry(job, host_list, added_at, now + lifetime_s))
        sizes = [len(each) for slot in self._slots.values() for each in _list_kept_values(slot, job.name, now)]
        if len(sizes) >= MAX_JOBS or sum(sizes) + len(value) > MAX_TOTAL_BYTES:
            cause = f"The limit is {MAX_JOBS:,} jobs, with {MAX_TOTAL_BYTES >> 20} MiB of ports and flows in total"
            raise ChangeRejectedError(cause, "Remove the jobs that have ended")
        return self._encode_replacement(job.name, [value], now)

    def encode_removal(self, name: str, now: float) -> Changes:
        if all(entry.job.name != name for entry in self.list_entries(now)):
            raise JobNotFoundError(name)
        return self._encode_replacement(name, [], now)

    def _encode_replacement(self, name: str, new_values: list[str], now: float) -> Changes:
        """Delete the job `name` and all expired jobs. Jobs that share a slot with one of them are written again."""
        changes: dict[str, str | None] = {}
        values = list(new_values)
        for key, slot in self._slots.items():
            if len(kept_values := _list_kept_values(slot, name, now)) < len(slot):
                changes[key] = None
                values += kept_values
        used_keys = self._slots.keys() - changes.keys()
        free_keys = (key for index in count() if (key := f"{KIND}/{index}") not in used_keys)
        return changes | dict(zip(free_keys, values, strict=False))


def _list_kept_values(slot: dict[str, JobEntry], removed_name: str, now: float) -> list[str]:
    return [value for value, entry in slot.items() if entry.job.name != removed_name and entry.expires_at > now]


def _encode_entry(entry: JobEntry) -> str:
    job = entry.job
    fields = job.name, job.hosts, job.pattern, job.flows, entry.host_list, entry.added_at, entry.expires_at
    return json.dumps(fields, separators=(",", ":"))


def _decode_entry(value: str) -> JobEntry:
    name, hosts, pattern, flows, host_list, added_at, expires_at, *_ = json.loads(value)  # a newer version may append
    job = Job(
        str(name),
        tuple(tuple(map(int, guids)) for guids in hosts),
        Pattern(pattern),
        tuple(Flow(int(source), int(destination), float(weight)) for source, destination, weight in flows),
    )
    return JobEntry(job, str(host_list), float(added_at), float(expires_at))
