"""The complete file and command-line configuration, as one immutable value."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ibweave.config.diagnostics import ConfigWarning
from ibweave.config.options import KEYS, Options
from ibweave.config.parsers.routing_files import RoutingFiles
from ibweave.config.partitions import Partitions
from ibweave.config.qos import QosPolicy
from ibweave.util.content_hash import hash_content


@dataclass(frozen=True)
class Configuration:
    options: Options = field(default_factory=Options)
    partitions: Partitions = field(default_factory=Partitions)
    qos: QosPolicy | None = None  # None unless qos is on and has a policy file
    names: Mapping[int, str] = field(default_factory=dict)  # by node GUID
    routing: RoutingFiles = field(default_factory=RoutingFiles)
    # The files that were read, by key. The key of opensm.conf is "config".
    files: Mapping[str, Path] = field(default_factory=dict, compare=False)

    @classmethod
    def from_options(cls, **options: Any) -> Configuration:
        """Return the configuration that has these `options` and no files."""
        return cls(Options(**options))

    def compute_fingerprints(self) -> dict[str, str]:
        """Return a digest, by topic, of the settings on which all SMs of a subnet must agree.

        For a secret key, only whether it is set is hashed: a value of 64 bits or fewer can be brute-forced.
        Keys at their default are omitted, so that a release that adds a key still agrees with its predecessor.
        """
        topics: dict[str, dict[str, object]] = {key.topic: {} for key in KEYS.values() if key.topic}
        for name, key in KEYS.items():
            if key.topic and (value := getattr(self.options, name)) != key.default:
                topics[key.topic][name] = True if key.secret else value
        topics["partitions"]["partition_config_file"] = self.partitions.digest
        topics["qos"]["qos_policy_file"] = self.qos
        topics["routing"]["routing_files"] = self.routing
        topics["routing"]["lfts_file"] = {
            switch_guid: hashlib.sha256(b"".join(part.tobytes() for part in lft)).digest()
            for switch_guid, lft in self.routing.tables.items()
        }
        return {topic: hash_content(settings).hex()[:16] for topic, settings in topics.items()}


class LoadResult(NamedTuple):
    config: Configuration
    warnings: tuple[ConfigWarning, ...]
