"""Loads a Configuration from opensm.conf, the flags, and every file that they name.

Any error aborts a startup. Any error in a reload leaves the configuration unchanged, and a file that was in use and
is now missing or empty is an error: an incomplete edit must not remove partition isolation.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ibweave.config.configuration import Configuration, LoadResult
from ibweave.config.diagnostics import ConfigWarning, Diagnostics, FileErrors, quote_text
from ibweave.config.error_codes import NEEDS_RESTART, RELOAD_REJECTED, SUSPICIOUS_SETTING, UNSUPPORTED_KEY
from ibweave.config.nvidia_options import ADAPTIVE_ROUTING
from ibweave.config.options import KEYS, Options, find_changed_keys
from ibweave.config.parsers import routing_files
from ibweave.config.parsers.node_name_map import parse_node_name_map
from ibweave.config.parsers.opensm_conf import ExplicitSettings
from ibweave.config.parsers.port_groups import parse_port_group_names, remove_port_group_lines
from ibweave.config.parsers.qos_policy_conf import parse_qos_policy
from ibweave.config.parsers.torus_conf import parse_torus
from ibweave.config.partitions import Partitions, parse_partitions
from ibweave.config.qos import QosPolicy
from ibweave.config.store_settings import load_tls_context
from ibweave.config.value_parsers import PATH, STATIC_ENGINES
from ibweave.util.errors import FileError
from ibweave.util.files import MAX_TEXT_CHARACTERS, is_absent, read_text

SEARCH_DIRECTORIES = (Path("/etc/opensm"), Path("/etc/rdma"), Path("/usr/local/etc/opensm"))
SEARCHED_FILE_KEYS = ("partition_config_file", "qos_policy_file", "torus_config")
KERNEL_RECEIVE_BUFFERS = 512
MAX_DUMP_CHARACTERS = 1 << 30

_CONTENT = re.compile(r"^[^\S\n]*[^\s#]", re.MULTILINE)
_ROUTING_FILES: dict[str, tuple[str, Callable[[str, Path], Any]]] = {
    "root_guid_file": ("roots", routing_files.parse_guids),
    "cn_guid_file": ("compute_nodes", routing_files.parse_guids),
    "io_guid_file": ("io_nodes", routing_files.parse_guids),
    "guid_routing_order_file": ("routing_order", routing_files.parse_guids),
    "ids_guid_file": ("ids", routing_files.parse_ids),
    "port_search_ordering_file": ("port_order", routing_files.parse_port_order),
    "hop_weights_file": ("hop_weights", routing_files.parse_hop_weights),
    "port_prof_ignore_file": ("ignored_ports", routing_files.parse_ignored_ports),
    "lfts_file": ("tables", routing_files.parse_lft_dump),
    "torus_config": ("torus", parse_torus),
}


def load_configuration(
    config_path: Path | None, flags: Mapping[str, object], previous: Configuration | None = None
) -> LoadResult:
    """Load the configuration. `flags` has values by key, and the number of -v flags under "verbose".

    With `previous` this is a reload, which never raises: on any error it returns `previous` itself.
    """
    loader = ConfigLoader(config_path, flags, previous)
    configuration = loader.load_files()
    if loader.errors and previous:
        rejections = (ConfigWarning(RELOAD_REJECTED, str(error).removesuffix(".")) for error in loader.errors)
        return LoadResult(previous, tuple(rejections))
    if loader.errors:
        raise FileErrors(loader.errors)
    return LoadResult(configuration, tuple(loader.warnings))


def _find_in_search_path(name: str, directories: tuple[Path, ...] = ()) -> Path | None:
    paths = (directory / name for directory in directories + SEARCH_DIRECTORIES)
    return next((path for path in paths if not is_absent(path)), None)


class ConfigLoader:
    """Loads every file that it can, and collects the errors. If there are any, its result is only for diagnostics."""

    def __init__(
        self, config_path: Path | None, flags: Mapping[str, object], previous: Configuration | None = None
    ) -> None:
        self.errors: list[FileError] = []
        self.warnings: list[ConfigWarning] = []
        self.settings = ExplicitSettings()
        self._flags = flags
        self._previous = previous
        self._files: dict[str, Path] = {}
        self._config_path = (
            config_path or (previous and previous.files.get("config")) or _find_in_search_path("opensm.conf")
        )
        self.explicit_options = self._read_options()

    def load_files(self) -> Configuration:
        options = self._retain_restart_only_values(self._reconcile_options(self.explicit_options))
        partitions = self._load_partitions(options)
        qos = self._load_qos_policy(options, partitions)
        names = self._load_node_names(options.node_name_map_name)
        self._check_store(options)
        return Configuration(options, partitions, qos, names, self._load_routing_files(options), self._files)

    def _read_options(self) -> Options:
        file_diagnostics, flag_diagnostics = Diagnostics(self._config_path or ""), Diagnostics("command line")
        with self._collect_diagnostics(file_diagnostics, flag_diagnostics):
            if text := self._read_file("config", self._config_path):
                self.settings.parse_file(text, file_diagnostics)
            for name, value in self._flags.items():
                with flag_diagnostics.capture_errors(None):
                    if name != "verbose":
                        self.settings.set_value(name, value, flag_diagnostics)
            self.settings.check_unsupported_keys()

        values = dict(self.settings.values)
        preferred_directories = tuple(
            each for each in SEARCH_DIRECTORIES if self._config_path and each == self._config_path.parent
        )
        for name in SEARCHED_FILE_KEYS:
            if not values.get(name):
                values[name] = (
                    _find_in_search_path(KEYS[name].default.name, preferred_directories) or KEYS[name].default
                )
        if not values.get("dump_files_dir"):
            values["dump_files_dir"] = Path(os.environ.get("OSM_TMP_DIR") or KEYS["dump_files_dir"].default)
        options = Options(**values)
        verbosity = int(str(self._flags.get("verbose", 0)))
        return replace(options, log_flags=(options.log_flags << verbosity | (1 << verbosity) - 1) & 0xFF)

    def _reconcile_options(self, explicit: Options) -> Options:
        """Resolve the keys that depend on each other, so that no other module has to."""
        sweep_s, lease_s = explicit.sweep_interval, explicit.m_key_lease_period
        if explicit.m_key_protection_level and lease_s and not 0 < sweep_s < lease_s:
            sweep_s = min(sweep_s or max(lease_s - 1, 1), 0xFFFE)
            lease_s = max(lease_s, sweep_s + 1)
            self._add_warning(
                f"sweeps renew the M_Key lease, so sweep_interval is {sweep_s} and m_key_lease_period is {lease_s}"
            )
        for engine in explicit.routing_engine:
            if static_engine := STATIC_ENGINES.get(engine):
                text = f"{engine} is an engine of NVIDIA's SM: {static_engine} runs instead, and {ADAPTIVE_ROUTING}"
                self.warnings.append(ConfigWarning(UNSUPPORTED_KEY, text))
        return replace(
            explicit,
            sweep_interval=sweep_s,
            m_key_lease_period=lease_s,
            routing_engine=tuple(dict.fromkeys(STATIC_ENGINES.get(each, each) for each in explicit.routing_engine)),
            part_enforce="off" if explicit.no_partition_enforcement else explicit.part_enforce,
            max_wire_smps=explicit.max_wire_smps or KERNEL_RECEIVE_BUFFERS,
            long_transaction_timeout=max(explicit.long_transaction_timeout, explicit.transaction_timeout),
        )

    def _retain_restart_only_values(self, options: Options) -> Options:
        previous_options = self._previous.options if self._previous else options
        restart_keys = [name for name in find_changed_keys(previous_options, options) if KEYS[name].restart]
        if restart_keys:
            self.warnings.append(
                ConfigWarning(NEEDS_RESTART, f"A restart is needed to change {', '.join(restart_keys)}")
            )
        return replace(options, **{name: getattr(previous_options, name) for name in restart_keys})

    def _check_store(self, options: Options) -> None:
        if self._previous:  # a reload does not read the TLS files
            return
        if options.store:
            with self._collect_diagnostics():
                load_tls_context(options.store_ca_file, options.store_cert_file, options.store_key_file)
        elif unused_keys := [name for name in find_changed_keys(Options(), options) if name.startswith("store_")]:
            self._add_warning(
                f"store is embedded, which does not use {', '.join(unused_keys)}; pass --store etcd://HOST:PORT"
            )

    def _load_partitions(self, options: Options) -> Partitions:
        key = "partition_config_file"
        path = options.partition_config_file
        previous_error_count = len(self.errors)
        partitions = self._parse_file(key, path, partial(parse_partitions, options=options)) or Partitions()
        self.warnings += partitions.warnings
        if path and not partitions.from_file and len(self.errors) == previous_error_count:
            if not self._is_optional(key, path) or key in self._files:
                remedy = "For a subnet without isolation, write Default=0x7fff, ipoib : ALL=full ;"
                self.errors.append(FileError(path, None, "has no rules", remedy))
            elif not is_absent(path):
                self._add_warning(f"{path} has no rules, so every port is a full member of the default partition")
        return partitions

    def _load_qos_policy(self, options: Options, partitions: Partitions) -> QosPolicy | None:
        key = "qos_policy_file"
        path = options.qos_policy_file
        qos = self._parse_file(key, path, parse_qos_policy) if options.qos or key in self._flags else None
        if not options.qos:
            if qos or any(name.startswith("qos_") and name != key for name in find_changed_keys(Options(), options)):
                self._add_warning("the QoS settings have no effect while qos is off; pass -Q, or set qos TRUE")
            return None
        if qos:
            self.warnings += qos.warnings
            referenced_names = {name for group in qos.port_groups for name in group.partitions}
            for name in sorted(referenced_names - set(partitions.names.values())):
                self._add_warning(f"{path}: no partition is named {quote_text(name)}")
        return qos

    def _load_node_names(self, path: Path | None) -> Mapping[int, str]:
        """Names are cosmetic: a file that cannot be read leaves them as they were, and never stops the SM."""
        if path is None:
            return {}
        diagnostics = Diagnostics(path)
        try:
            text = self._read_file("node_name_map_name", path) or ""
        except FileError as error:
            self._add_warning(f"{error.cause}, so node names are not taken from it")
            return self._previous.names if self._previous else {}
        names = parse_node_name_map(text, diagnostics)
        self.warnings += diagnostics.warnings
        return names

    def _load_port_group_names(self) -> frozenset[str]:
        path = PATH.parse(self.settings.unsupported.get("pgrp_policy_file", ""))
        with suppress(FileError):  # the key has its own warning, and a line that needs the file gets an error
            return parse_port_group_names(read_text(path)) if path else frozenset()
        return frozenset()

    def _load_routing_files(self, options: Options) -> routing_files.RoutingFiles:
        if "file" in options.routing_engine and not options.lfts_file:
            self._add_warning("the file engine has no LFTs to load; pass -U, or set lfts_file")
        is_required = {"torus_config": "torus-2QoS" in options.routing_engine or "torus_config" in self._flags}
        group_names = self._load_port_group_names()

        def parse_without_groups(parse: Callable[[str, Path], Any], text: str, path: Path) -> Any:
            diagnostics = Diagnostics(path)
            with self._collect_diagnostics(diagnostics):
                text = remove_port_group_lines(text, group_names, diagnostics) if group_names else text
            return parse(text, path)

        parsed_files = {
            attribute: parsed
            for key, (attribute, parse) in _ROUTING_FILES.items()
            if is_required.get(key, True)
            and (parsed := self._parse_file(key, getattr(options, key), partial(parse_without_groups, parse)))
        }
        return routing_files.RoutingFiles(**parsed_files)

    def _is_optional(self, key: str, path: Path) -> bool:
        """Return whether `path` may be absent. `opensm -c` names these two files whether or not they exist."""
        return (
            key in ("partition_config_file", "qos_policy_file")
            and key not in self._flags
            and not (self._previous and key in self._previous.files)
            and path.name == KEYS[key].default.name
            and path.parent
            in (KEYS[key].default.parent, *SEARCH_DIRECTORIES, self._config_path and self._config_path.parent)
        )

    def _parse_file[Parsed](self, key: str, path: Path | None, parse: Callable[[str, Path], Parsed]) -> Parsed | None:
        with self._collect_diagnostics():
            if path and (text := self._read_file(key, path)) is not None:
                return parse(text, path)
        return None

    def _read_file(self, key: str, path: Path | None) -> str | None:
        if path is None or (self._is_optional(key, path) and is_absent(path)):
            return None
        text = read_text(path, MAX_DUMP_CHARACTERS if key == "lfts_file" else MAX_TEXT_CHARACTERS)
        if _CONTENT.search(text):
            self._files[key] = path
        elif self._previous and key in self._previous.files:
            raise FileError(path, None, "is now empty", "Restore it, or restart the SM if the empty file is intended")
        elif key not in ("config", "partition_config_file") and not self._is_optional(key, path):
            self._add_warning(f"{path} is empty")
        return text

    @contextmanager
    def _collect_diagnostics(self, *collectors: Diagnostics) -> Iterator[None]:
        raised: tuple[FileError, ...] = ()
        try:
            yield
        except FileError as error:
            raised = error.errors if isinstance(error, FileErrors) else (error,)
        self.errors += dict.fromkeys([*(error for diagnostics in collectors for error in diagnostics.errors), *raised])
        self.warnings += [warning for diagnostics in collectors for warning in diagnostics.warnings]

    def _add_warning(self, text: str) -> None:
        self.warnings.append(ConfigWarning(SUSPICIOUS_SETTING, text))
