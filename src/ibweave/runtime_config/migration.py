"""Migrates documents.json, format 1. Each SM migrates its own copy, which may be out of date.

An entry of a document is stored as `KEY@SOURCE`, where the source names the document's generation and content. So
equal copies write equal entries, only the highest generation counts, and a later write of `KEY` overrides them all.
"""

import zlib
from collections.abc import Collection, Iterable, Mapping
from itertools import chain

import msgspec

from ibweave.runtime_config import drains, tenant_table
from ibweave.runtime_config.store import Changes, Values
from ibweave.runtime_config.tenants import Tenant
from ibweave.storage.state_files import StateFileStore
from ibweave.util.errors import FileError

FILE_NAME = "documents.json"
SOURCE_PREFIX = "migrated/"  # then DOCUMENT/GENERATION.CHECKSUM
DOCUMENT_BY_KIND = dict.fromkeys(tenant_table.TenantTable.kinds, "partitions") | {drains.KIND: "drains"}


class MigratedEntries:
    """A store's entries, over those of documents.json."""

    def __init__(self, entries: Mapping[str, Values], state_files: StateFileStore) -> None:
        self._entries = entries
        self._sources: dict[str, list[str]] = {}  # by document name, those of the highest generation
        self._unsaved = _read_documents(state_files, entries)  # by source key, the entries that the store lacks
        self._unsaved_entries = {key: value for changes in self._unsaved.values() for key, value in changes.items()}
        self._source_keys = {key for key in chain(entries, self._unsaved) if key.startswith(SOURCE_PREFIX)}
        self._select_sources()

    def get_values(self, key: str) -> frozenset[str | None]:
        """Sources of one generation that disagree give several values, as concurrent writes do."""
        if values := self._entries.get(key):
            return frozenset(values)
        return frozenset(map(self._get_migrated_value, self._list_migrated_keys(key)))

    def list_keys(self) -> list[str]:
        return _strip_sources(chain(self._entries, self._unsaved_entries))

    def translate_keys(self, store_keys: Collection[str]) -> list[str]:
        """Return the keys that are affected by an update of `store_keys`."""
        source_keys = {key for key in store_keys if key.startswith(SOURCE_PREFIX)}
        for source_key in source_keys:
            for key in self._unsaved.pop(source_key, ()):
                del self._unsaved_entries[key]
        if source_keys <= self._source_keys:
            return _strip_sources(store_keys)
        self._source_keys |= source_keys
        self._select_sources()
        return self.list_keys()

    def get_unsaved_changes(self) -> Changes:
        return self._unsaved_entries.copy()

    def extend_changes(self, changes: Changes) -> Changes:
        """Also delete the entries that `changes` override, which would reappear when a tombstone expires."""
        if not self._source_keys:
            return changes
        migrated_keys = chain.from_iterable(map(self._list_migrated_keys, changes))
        overridden = {key: None for key in migrated_keys if self._get_migrated_value(key) is not None}
        return {**self._unsaved_entries, **overridden, **changes}

    def _list_migrated_keys(self, key: str) -> list[str]:
        document_name = DOCUMENT_BY_KIND.get(key.partition("/")[0], "")
        return [f"{key}@{source}" for source in self._sources.get(document_name, ())]

    def _get_migrated_value(self, migrated_key: str) -> str | None:
        values = self._entries.get(migrated_key) or (self._unsaved_entries.get(migrated_key),)
        return None if None in values else values[0]

    def _select_sources(self) -> None:
        for name in set(DOCUMENT_BY_KIND.values()):
            prefix = f"{SOURCE_PREFIX}{name}/"
            sources = sorted(key.removeprefix(prefix) for key in self._source_keys if key.startswith(prefix))
            generations = {source: source.partition(".")[0] for source in sources}
            highest = max(generations.values(), key=lambda digits: (len(digits), digits), default="")
            self._sources[name] = [source for source in sources if generations[source] == highest]


def _strip_sources(store_keys: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(key.partition("@")[0] for key in store_keys))


def _read_documents(state_files: StateFileStore, entries: Mapping[str, Values]) -> dict[str, dict[str, str]]:
    """Return the entries of each document that the store has not migrated, by source key."""
    if not (text := state_files.read_file(FILE_NAME)):
        return {}
    remedy = "Restore it from another SM, or remove it to lose what was set through the API"
    try:
        content = msgspec.json.decode(text, type=dict[str, object])
        documents = msgspec.convert(content.get("documents"), dict[str, tuple[int, str]])
    except msgspec.MsgspecError:
        content = {}
    if content.get("format") != 1:
        raise FileError(state_files.get_path(FILE_NAME), None, "is damaged, or is from a newer ibweave", remedy)
    unsaved = {}
    for name, (generation, document) in documents.items():
        source = f"{generation}.{zlib.crc32(document.encode()):08x}"
        source_key = f"{SOURCE_PREFIX}{name}/{source}"
        if name in DOCUMENT_BY_KIND.values() and source_key not in entries:
            try:
                converted = _convert_document(name, document)
            except msgspec.MsgspecError as error:
                cause = f"the {name} in documents.json cannot be read ({error})"
                raise FileError(state_files.get_path(FILE_NAME), None, cause, remedy) from None
            unsaved[source_key] = {f"{key}@{source}": value for key, value in converted.items()} | {source_key: ""}
    return unsaved


def _convert_document(name: str, document: str) -> dict[str, str]:
    if name == "drains":
        return drains.encode_drains(msgspec.json.decode(document, type=list[drains.Drain]))
    tenants = msgspec.json.decode(document, type=list[Tenant])
    return {key: value for tenant in tenants for key, value in tenant_table.encode_tenant(tenant, "0").items()}
