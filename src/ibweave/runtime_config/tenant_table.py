"""Tenants as store entries. In a conflict, a port gets only the access that both sides gave it.

    tenant/PKEY           CREATION_ID, which differs each time that the P_Key is created
    setting/PKEY/NAME     the value, as JSON
    member/PKEY/GUID      CREATION_ID MEMBERSHIP INDEX0
    port/GUID             the P_Keys of the port's tenants, as of the last time that it joined one

A *withheld* member gets no P_Key from the tenant, and stays limited in the default partition.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import msgspec

from ibweave.config.partitions import Membership
from ibweave.runtime_config.steps import SLICE_COST, Steps
from ibweave.runtime_config.store import Changes
from ibweave.runtime_config.table import Conflict
from ibweave.runtime_config.tenants import MemberSettings, Tenant
from ibweave.sm.state.staleness import TenantHistory
from ibweave.util.formatting import format_guid

SETTING_TYPES: dict[str, type[object]] = {"name": str, "isolate": bool, "ipoib": bool, "mtu": int}
_MOST_RESTRICTIVE: dict[str, Callable[[Any], Any]] = {"name": min, "isolate": max, "ipoib": min, "mtu": min}


class _Member(NamedTuple):
    creation_ids: frozenset[str]
    settings: MemberSettings | None  # None if it was concurrently removed
    has_conflict: bool


@dataclass
class _Entries:
    """The live entries of one P_Key."""

    creation_ids: frozenset[str] = frozenset()  # empty if the tenant is deleted
    settings: dict[str, set[Any]] = field(default_factory=dict)
    members: dict[int, _Member] = field(default_factory=dict)

    def find_common_creation_id(self) -> str | None:
        """Return a creation of the tenant in which all its members were added, if there is one."""
        distinct_ids = {member.creation_ids for member in self.members.values()}
        return min(self.creation_ids.intersection(*distinct_ids), default=None)


def encode_tenant(tenant: Tenant, creation_id: str) -> dict[str, str]:
    settings = _encode_settings(tenant.pkey, {name: getattr(tenant, name) for name in SETTING_TYPES})
    members = _encode_members(tenant.pkey, tenant.members, creation_id)
    return {f"tenant/{tenant.pkey:x}": creation_id} | settings | members


class TenantTable:
    kinds: ClassVar[tuple[str, ...]] = "tenant", "setting", "member", "port"

    def __init__(self) -> None:
        self.tenants: dict[int, Tenant] = {}  # by P_Key; replaced, never changed, since other threads read it
        self.isolated_guids: frozenset[int] = frozenset()  # the withheld members
        self.history = TenantHistory()
        self._resolved_tenants: dict[int, Tenant] = {}  # not yet published
        self._loaded_history = TenantHistory()  # likewise, or a stale master would release retained P_Keys too early
        self._entries: dict[int, _Entries] = {}
        self._pkeys_by_guid: dict[int, tuple[int, ...]] = {}  # of all the member entries of a port
        self._port_values: dict[int, tuple[frozenset[int], ...]] = {}
        self._withheld_pkeys: dict[int, set[int]] = {}  # by GUID: tenants that it joined at different SMs
        self._isolated_by_pkey: dict[int, list[int]] = {}
        self._conflicts: dict[int, list[Conflict]] = {}
        self._dirty_pkeys: set[int] = set()
        self._dirty_guids: set[int] = set()

    def has_entries(self, pkey: int) -> bool:
        """Whether `pkey` is a tenant, or a deleted tenant with a conflict."""
        return pkey in self._entries

    def encode_addition(
        self, pkey: int, members: Mapping[int, MemberSettings], settings: Mapping[str, Any], new_creation_id: str
    ) -> Changes:
        """Entries are written even if they are unchanged, so that they conflict with a concurrent removal."""
        changes = {}
        creation_id = self._entries.get(pkey, _Entries()).find_common_creation_id()
        if creation_id is None:
            creation_id = new_creation_id
            changes = encode_tenant(self.tenants.get(pkey) or _create_tenant(pkey), creation_id)
        changes |= _encode_settings(pkey, settings) | _encode_members(pkey, members, creation_id)
        for guid in members:
            pkeys = (self._list_joined_pkeys(guid) - self._withheld_pkeys.get(guid, set())) | {pkey}
            changes[f"port/{guid:x}"] = " ".join(f"{each:x}" for each in sorted(pkeys))
        return changes

    def encode_removal(self, pkey: int, guids: Iterable[int]) -> Changes:
        changes: dict[str, None] = {}
        for guid in guids:
            changes[f"member/{pkey:x}/{guid:x}"] = None
            if guid in self._port_values and self._pkeys_by_guid.get(guid) == (pkey,):
                changes[f"port/{guid:x}"] = None
        return changes

    def encode_deletion(self, pkey: int) -> Changes:
        keys = [f"tenant/{pkey:x}", *(f"setting/{pkey:x}/{name}" for name in SETTING_TYPES)]
        return {**dict.fromkeys(keys), **self.encode_removal(pkey, self._entries.get(pkey, _Entries()).members)}

    def load_entry(self, key: str, values: frozenset[str | None]) -> None:
        live_values = frozenset(value for value in values if value is not None)
        match key.split("/"):
            case "member", pkey, guid:
                self._load_member(int(pkey, 16), int(guid, 16), _decode_member(values))
            case "port", guid:
                self._load_port(int(guid, 16), tuple(map(_decode_pkeys, live_values)))
            case "tenant", pkey:
                self._edit_entries(int(pkey, 16)).creation_ids = frozenset() if None in values else live_values
            case "setting", pkey, name if name in SETTING_TYPES:
                decoded = {msgspec.json.decode(value, type=SETTING_TYPES[name]) for value in live_values}
                self._edit_entries(int(pkey, 16)).settings[name] = decoded

    def resolve_entries(self) -> Steps[None]:
        for guid in self._dirty_guids:
            self._resolve_port(guid)
            yield 1
        tenants = self.tenants.copy()
        for pkey in sorted(self._dirty_pkeys):
            if (tenant := self._resolve_tenant(pkey)) is None:
                tenants.pop(pkey, None)
            elif tenant != tenants.get(pkey):
                tenants[pkey] = tenant
                if len(self._dirty_guids) >= SLICE_COST:
                    yield from tenant.precompute_rules()
        self._dirty_guids.clear()
        self._dirty_pkeys.clear()
        self._resolved_tenants = tenants

    def publish_entries(self) -> bool:
        self.history.pkeys |= self._loaded_history.pkeys
        self.history.guids |= self._loaded_history.guids
        self._loaded_history = TenantHistory()
        previous = self.tenants, self.isolated_guids
        self.tenants = self._resolved_tenants
        self.isolated_guids = frozenset[int]().union(*self._isolated_by_pkey.values())
        return previous != (self.tenants, self.isolated_guids)

    def get_conflicts(self) -> Iterator[Conflict]:
        for _, conflicts in sorted(self._conflicts.items()):
            yield from conflicts

    def _edit_entries(self, pkey: int) -> _Entries:
        self._dirty_pkeys.add(pkey)
        if pkey not in self._entries:
            self._entries[pkey] = _Entries()
        return self._entries[pkey]

    def _load_member(self, pkey: int, guid: int, member: _Member | None) -> None:
        self._loaded_history.pkeys.add(pkey)
        self._loaded_history.guids.add(guid)
        members = self._edit_entries(pkey).members
        pkeys = self._pkeys_by_guid.pop(guid, ())
        if member:
            pkeys += () if guid in members else (pkey,)
            members[guid] = member
        elif members.pop(guid, None):
            pkeys = tuple(each for each in pkeys if each != pkey)
        if pkeys:
            self._pkeys_by_guid[guid] = pkeys
        self._dirty_guids.add(guid)

    def _load_port(self, guid: int, pkey_sets: tuple[frozenset[int], ...]) -> None:
        if pkey_sets:
            self._port_values[guid] = pkey_sets
        else:
            self._port_values.pop(guid, None)
        self._dirty_guids.add(guid)

    def _list_joined_pkeys(self, guid: int) -> set[int]:
        return {pkey for pkey in self._pkeys_by_guid.get(guid, ()) if self._entries[pkey].members[guid].settings}

    def _resolve_port(self, guid: int) -> None:
        """A port may be in several tenants only if one writer saw it in all of them."""
        joined, pkey_sets = self._list_joined_pkeys(guid), self._port_values.get(guid)
        withheld = set()
        if pkey_sets and not any(joined <= pkeys for pkeys in pkey_sets):
            withheld = joined - frozenset.intersection(*pkey_sets)
        self._dirty_pkeys |= withheld ^ self._withheld_pkeys.pop(guid, set())
        if withheld:
            self._withheld_pkeys[guid] = withheld

    def _resolve_tenant(self, pkey: int) -> Tenant | None:
        entries = self._entries[pkey]
        settings = {name: _MOST_RESTRICTIVE[name](values) for name, values in entries.settings.items() if values}
        members, conflicts = self._resolve_members(pkey, entries)
        prefix = f"Partition {pkey:#06x}"
        if entries.creation_ids:
            for name, values in sorted(entries.settings.items()):
                if len(values) > 1:
                    conflicts.append(Conflict(f"{prefix} got a different {name} at each of two SMs", pkey))
        elif entries.members or settings:
            conflicts.append(Conflict(f"{prefix} was deleted at one SM and changed at another", pkey))
        else:
            del self._entries[pkey]
        self._conflicts.pop(pkey, None)
        self._isolated_by_pkey.pop(pkey, None)
        if conflicts:
            self._conflicts[pkey] = conflicts
            if settings.get("isolate", True):
                self._isolated_by_pkey[pkey] = [guid for guid in entries.members if guid not in members]
        return replace(_create_tenant(pkey), members=members, **settings) if entries.creation_ids else None

    def _resolve_members(self, pkey: int, entries: _Entries) -> tuple[dict[int, MemberSettings], list[Conflict]]:
        is_one_creation = entries.find_common_creation_id() is not None
        members, conflicts = {}, []
        for guid, (creation_ids, settings, has_conflict) in entries.members.items():
            if not entries.creation_ids:
                cause = "was added while another SM deleted the partition"
            elif settings is None:
                cause = "was added at one SM and removed at another"
            elif not is_one_creation and not creation_ids >= entries.creation_ids:
                cause = "was added while another SM created a partition with the same P_Key"
            elif pkey in self._withheld_pkeys.get(guid, ()):
                cause = "was added while another SM added it to a different partition"
            else:
                members[guid] = settings
                if not has_conflict:
                    continue
                cause = "got a different membership or index0 at each of two SMs"
            outcome = f"it is a {members[guid][0]} member" if guid in members else "it does not get the P_Key"
            text = f"In partition {pkey:#06x}, {format_guid(guid)} {cause}; {outcome}"
            conflicts.append(Conflict(text, pkey, guid, is_withheld=guid not in members))
        return members, conflicts


def _create_tenant(pkey: int) -> Tenant:
    return Tenant(pkey, f"api-{pkey:#06x}")


def _encode_settings(pkey: int, settings: Mapping[str, Any]) -> dict[str, str]:
    return {f"setting/{pkey:x}/{name}": json.dumps(value) for name, value in settings.items()}  # ASCII only


def _encode_members(pkey: int, members: Mapping[int, MemberSettings], creation_id: str) -> dict[str, str]:
    return {f"member/{pkey:x}/{guid:x}": f"{creation_id} {kind} {index0:d}" for guid, (kind, index0) in members.items()}


@lru_cache(maxsize=1024)  # members with equal values share one object
def _decode_member(values: frozenset[str | None]) -> _Member | None:
    creation_ids, all_terms = set(), set()
    for value in values:
        if value is not None:
            creation_id, membership, index0 = value.split()
            creation_ids.add(creation_id)
            all_terms.add((Membership(membership), index0 == "1"))
    if not all_terms:
        return None
    narrowest = min((membership for membership, _ in all_terms), key=list(Membership).index)
    settings = None if None in values else (narrowest, all(is_first for _, is_first in all_terms))
    return _Member(frozenset(creation_ids), settings, len(all_terms) > 1)


@lru_cache(maxsize=1024)
def _decode_pkeys(value: str) -> frozenset[int]:
    return frozenset(int(word, 16) for word in value.split())
