"""Parses and writes opensm.conf, one key and value per line. Messages omit the values of secret and unknown keys."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ibweave.config.diagnostics import (
    MAX_WARNINGS,
    Diagnostics,
    find_closest_match,
    is_safe_to_suggest,
    iter_content_lines,
)
from ibweave.config.error_codes import UNKNOWN_KEY, UNSUPPORTED_KEY
from ibweave.config.options import KEYS, Options
from ibweave.config.unsupported_options import UNSUPPORTED_KEYS, SupportStatus
from ibweave.config.value_parsers import MAX_GUID, NULL, parse_number, split_list
from ibweave.util.errors import OperatorError

_ALIASES = {"dimn_ports_file": "port_search_ordering_file"}
_SETTING = re.compile(r"([^\s=]*)\s*(=?)\s*(.*)", re.DOTALL)
_NON_SECRET_KEY = re.compile(r"[a-z_-]{1,60}(?:\d{1,2}[a-z_-]{2,60})?", re.IGNORECASE)
_SECURITY_KEYS = {
    "partition_config_file",
    "allowed_sm_guids",
    "no_partition_enforcement",
    *(name for name in KEYS if name.startswith("store")),
    *(name for name, key in KEYS.items() if key.secret or key.topic in ("keys", "partitions")),
    *(name for name, key in UNSUPPORTED_KEYS.items() if key.is_security_feature),
}


@dataclass
class ExplicitSettings:
    """The values set explicitly in opensm.conf and by flags. A later value overrides an earlier one."""

    values: dict[str, Any] = field(default_factory=dict)  # by supported key
    unsupported: dict[str, str] = field(default_factory=dict)  # by unsupported key, unparsed
    _origins: dict[str, tuple[Diagnostics, int | None]] = field(default_factory=dict)

    def parse_file(self, text: str, diagnostics: Diagnostics) -> None:
        for line, content in iter_content_lines(text):
            with diagnostics.capture_errors(line):
                word, equals_sign, value = _SETTING.findall(content)[0]
                name = _ALIASES.get(word.lower(), word.lower())
                if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
                    value = value[1:-1]
                if not (mismatch := _describe_opensm_mismatch(name, word, bool(equals_sign), value)):
                    self.set_value(name, value, diagnostics)
                elif name in _SECURITY_KEYS:
                    raise OperatorError(f"OpenSM does not apply this {name} line", f"To apply it, {mismatch}")
                else:
                    diagnostics.add_warning(f"this {name} line has no effect, as in OpenSM; {mismatch}", UNKNOWN_KEY)

    def set_value(self, name: str, value: object, diagnostics: Diagnostics) -> None:
        """Set key `name`. A string `value` is parsed with the key's syntax; any other type is stored unchanged."""
        if name in KEYS:
            key = KEYS[name]
            if isinstance(value, str):
                value = key.syntax.merge_values(self.values.get(name, key.default), parse_value(name, value))
            self.values[name] = value
        elif name in UNSUPPORTED_KEYS:
            self.unsupported[name] = str(value)
            self._origins[name] = (diagnostics, diagnostics.line)
        else:
            _report_unknown_key(name, diagnostics)

    def check_unsupported_keys(self) -> None:
        """Report the unsupported keys that are in use, with one warning for all keys of one feature."""
        names_by_feature: dict[tuple[SupportStatus, str], list[str]] = defaultdict(list)
        for name, value in self.unsupported.items():
            key = UNSUPPORTED_KEYS[name]
            diagnostics, line = self._origins[name]
            if self._has_no_effect(name, value):
                continue
            if key.is_security_feature:
                cause = f"{name} is a security feature of NVIDIA's SM, and without it {key.explanation}"
                diagnostics.add_error(line, cause, "Remove the line if that is acceptable")
            else:
                names_by_feature[key.status, key.explanation].append(name)
        for (status, explanation), names in names_by_feature.items():
            diagnostics, diagnostics.line = self._origins[names[0]]
            vendor_suffix = " (of NVIDIA's SM)" if status is SupportStatus.NVIDIA else ""
            diagnostics.add_warning(f"no support for {', '.join(names)}{vendor_suffix}: {explanation}", UNSUPPORTED_KEY)

    def _has_no_effect(self, name: str, value: str) -> bool:
        if name == "prefix_routes_file":  # OpenSM sets a default path, which rarely exists
            return not os.path.isfile(value)  # noqa: PTH113 - Path.is_file raises on a long name
        with suppress(OperatorError):
            value = str(parse_number(value, MAX_GUID))
        if name == "master_sm_priority" and value == str(self.values.get("sm_priority", 0)):
            return True
        no_op_values = UNSUPPORTED_KEYS[name].no_op_values
        return no_op_values is None or (value.lower() or NULL) in no_op_values


def parse_value(name: str, text: str) -> Any:
    try:
        return KEYS[name].syntax.parse(text)
    except OperatorError as error:
        if KEYS[name].secret:
            raise OperatorError(f"{name} is not a 64-bit number", "Write 0x and up to 16 hexadecimal digits") from None
        raise OperatorError(f"{name}: {error.cause}", error.remedy) from None


def _describe_opensm_mismatch(name: str, word: str, has_equals_sign: bool, value: str) -> str:
    """Return the correction of a line that OpenSM does not read as written, or "".

    Applying such a line would change a subnet that moves from OpenSM. `word` is key `name` as the line spells it.
    """
    if name not in KEYS or KEYS[name].new:
        return ""
    if has_equals_sign:
        return "separate the key and its value by a space, not by ="
    if not word.islower():
        return "write the key in lower case"
    keyword_by_lower_case = {keyword.lower(): keyword for keyword in KEYS[name].syntax.keywords}
    for each in split_list(value):
        if (keyword := keyword_by_lower_case.get(each.lower(), each)) != each:
            return f"write {keyword}, not {each}"
    return ""


def _report_unknown_key(word: str, diagnostics: Diagnostics) -> None:
    if len(diagnostics.warnings) >= MAX_WARNINGS:
        raise OperatorError(f"more than {MAX_WARNINGS} keys are unknown", "Check that the path names an opensm.conf")
    safe_prefix = match[0] if (match := _NON_SECRET_KEY.match(word)) and not re.fullmatch(r"[0-9a-f]+", word) else ""
    subject = f"'{safe_prefix}{'' if safe_prefix == word else '...'}'" if safe_prefix else "the first word"
    suggestion = find_closest_match(safe_prefix, [*KEYS, *UNSUPPORTED_KEYS], min_similarity=0.8)
    if suggestion in _SECURITY_KEYS:
        remedy = f"Write {suggestion}" if is_safe_to_suggest(suggestion) else "Correct or remove the line"
        raise OperatorError(f"{subject} is not a key, and resembles a security option", remedy)
    hint = f"; perhaps you meant {suggestion}" if is_safe_to_suggest(suggestion) else ""
    diagnostics.add_warning(f"{subject} is not a key{hint}", UNKNOWN_KEY)


def format_opensm_conf(options: Options, unsupported: Mapping[str, str]) -> str:
    """Return an opensm.conf that OpenSM can read too. Keys that OpenSM lacks are commented out if at their default."""
    paragraphs = []
    for name, key in KEYS.items():
        value = key.default if name == "once" else getattr(options, name)  # -o applies to one run only
        prefix = "# " if key.new and value == key.default else ""
        formatted = key.syntax.format_value(value)
        lines = [
            _format_line(name, each) for each in (formatted.split("\n") if isinstance(value, tuple) else [formatted])
        ]
        paragraphs.append("\n".join([f"# {key.summary}.", *(prefix + line for line in lines)]))
    if unsupported:
        paragraphs.append(
            "\n".join(
                [
                    "# Not used by ibweave; preserved for other SMs.",
                    *(_format_line(*each) for each in unsupported.items()),
                ]
            )
        )
    return "\n\n".join(paragraphs) + "\n"


def _format_line(name: str, value: str) -> str:
    if "#" in value or "\n" in value or "\r" in value:
        raise OperatorError(
            f"The value of {name} contains # or a line break, which opensm.conf cannot represent",
            "Remove that character",
        )
    return f'{name} "{value}"' if value != value.strip() else f"{name} {value}"


def contains_secrets(options: Options, unsupported: Mapping[str, str]) -> bool:
    has_supported_secret = any(key.secret and getattr(options, name) != key.default for name, key in KEYS.items())
    return has_supported_secret or "key_mgr_seed" in unsupported
