"""The grammar of partitions.conf.

    rule    = [name] ["=" pkey] {"," flag} ":" {member | group} ";"
    member  = (guid | ALL | ALL_CAS | ALL_VCAS | ALL_SWITCHES | ALL_ROUTERS | SELF) ["=" membership]
    group   = "mgid=" gid {"," flag} newline

Members are separated by commas or line breaks. A keyword in a letter case that OpenSM rejects grants no more than it
does there. Where OpenSM would skip an unknown word, or fall back to full
membership for all ports, this parser reports an error.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from ipaddress import AddressValueError, IPv6Address
from pathlib import Path

from ibweave.config.diagnostics import (
    ConfigWarning,
    Diagnostics,
    build_unknown_word_error,
    iter_content_lines,
    quote_text,
)
from ibweave.config.error_codes import UNSUPPORTED_KEY
from ibweave.config.partitions import (
    IPOIB_QKEY,
    LINK_LOCAL,
    MGID_PKEY_SHIFT,
    MGID_SCOPE_SHIFT,
    Member,
    Membership,
    Partition,
    PortKeyword,
    StaticGroup,
)
from ibweave.config.value_parsers import parse_guid, parse_keyword, parse_number
from ibweave.util.errors import OperatorError
from ibweave.wire.rates import MTU_BYTES, RATE_GBPS
from ibweave.wire.smp import DEFAULT_PKEY, FULL_MEMBER

_IP_SIGNATURES = (0x401B, 0x601B)
_GROUP_FLAGS = {  # the StaticGroup field, and its maximum and minimum values
    "rate": ("rate", max(RATE_GBPS), min(RATE_GBPS)),
    "mtu": ("mtu", max(MTU_BYTES), min(MTU_BYTES)),
    "sl": ("sl", 15, 0),
    "Q_Key": ("qkey", 0xFFFF_FFFF, 0),
    "TClass": ("tclass", 255, 0),
    "FlowLabel": ("flow_label", 0xFFFFF, 0),
    "scope": ("scope", 15, 1),
}
_RULE_FLAGS = ("ipoib", "indx0", "defmember")
_MGID = re.compile(r"\bmgid\s*=", re.IGNORECASE)

_Lines = list[tuple[int, str]]


@dataclass
class _Flags:
    settings: dict[str, int] = field(default_factory=dict)
    scopes: frozenset[int] = frozenset()
    ipoib: bool = False
    index0: bool = False
    membership: Membership = Membership.LIMITED


def parse_rules(text: str, path: Path | str, qos: bool) -> tuple[tuple[Partition, ...], tuple[ConfigWarning, ...]]:
    parser = _RuleParser(Diagnostics(path), qos)
    rules = tuple(rule for lines in _split_rules(text) if (rule := parser.parse_rule(lines)))
    parser.diagnostics.raise_errors()
    if rules and not list(iter_content_lines(text))[-1][1].endswith(";"):
        parser.diagnostics.add_warning("the last rule has no semicolon; check that the file is not truncated")
    return rules, tuple(parser.diagnostics.warnings)


def _split_rules(text: str) -> Iterator[_Lines]:
    lines: _Lines = []
    for line, content in iter_content_lines(text):
        for index, chunk in enumerate(content.split(";")):
            if index and lines:
                yield lines
                lines = []
            if chunk.strip():
                lines.append((line, chunk))
    if lines:
        yield lines


def _split_assignments(text: str) -> Iterator[tuple[str, str | None]]:
    for item in text.split(","):
        name, equals, value = item.partition("=")
        if item.strip():
            yield name.strip(), value.strip() if equals else None


def _expand_scopes(group: StaticGroup, scopes: frozenset[int]) -> list[StaticGroup]:
    unscoped = group.mgid & ~(0xF << MGID_SCOPE_SHIFT)
    return [replace(group, mgid=unscoped | scope << MGID_SCOPE_SHIFT) for scope in sorted(scopes or {LINK_LOCAL})]


class _RuleParser:
    def __init__(self, diagnostics: Diagnostics, qos: bool) -> None:
        self.diagnostics = diagnostics
        self._qos = qos
        self._pkey_by_name = {"Default": DEFAULT_PKEY}
        self._used_pkeys = {DEFAULT_PKEY}
        self._generated_names: dict[int, str] = {}
        self._warned_of_case = False

    def parse_rule(self, lines: _Lines) -> Partition | None:
        start_line = lines[0][0]
        colon_index = next((index for index, (_, text) in enumerate(lines) if ":" in text), None)
        if colon_index is None:
            self.diagnostics.add_error(
                start_line, "this rule has no colon", "Write rules as Name=0x0001, ipoib : ALL=full ;"
            )
            return None
        before, _, after = lines[colon_index][1].partition(":")
        header, _, flag_text = "\n".join([*(text for _, text in lines[:colon_index]), before]).partition(",")
        name, pkey = "", 0
        with self.diagnostics.capture_errors(start_line):
            name, pkey = self._parse_name_and_pkey(header)
        flags = self._parse_flags(start_line, flag_text, _Flags(), _RULE_FLAGS)
        if not self._qos and flags.settings.pop("sl", 0):
            self.diagnostics.add_warning("sl has no effect while qos is off, so SL 0 is used")

        members: list[Member] = []
        groups = self._build_broadcast_groups(pkey, flags)
        for line, text in [(lines[colon_index][0], after), *lines[colon_index + 1 :]]:
            member_text, *group_texts = _MGID.split(text)
            if ":" in member_text:
                self.diagnostics.add_error(
                    line, f"the rule that starts on line {start_line} is not terminated", "End it with a semicolon"
                )
                break
            for guid_or_class, membership in _split_assignments(member_text):
                with self.diagnostics.capture_errors(line):
                    members += self._parse_member(guid_or_class, membership, flags.membership)
            for group_text in group_texts:
                with self.diagnostics.capture_errors(line):
                    groups += self._parse_groups(line, group_text, pkey, flags)
        return Partition(
            name, pkey, tuple(members), tuple(groups), flags.settings.get("sl", 0), flags.index0, start_line
        )

    def _parse_name_and_pkey(self, header: str) -> tuple[str, int]:
        name, equals, pkey_text = (part.strip() for part in header.partition("="))
        if "\n" in name:
            raise OperatorError(f"{quote_text(name.splitlines()[0])} is not a rule", "Start a comment with #")
        if not equals and name[:1].isdigit():
            name, equals, pkey_text = "", "=", name
        pkey = parse_number(pkey_text, 0xFFFF) & ~FULL_MEMBER if equals else 0
        if self._generated_names.get(pkey, name) != name:
            other_name = quote_text(self._generated_names[pkey])
            cause = f"P_Key {pkey:#06x} was already generated for {other_name}; the two would merge"
            raise OperatorError(cause, "Give each partition a unique P_Key")
        pkey = pkey or self._pkey_by_name.get(name) or self._allocate_pkey(name)
        if name and pkey not in self._used_pkeys:
            self._pkey_by_name.setdefault(name, pkey)
        self._used_pkeys.add(pkey)
        return name or f"{pkey:04x}", pkey

    def _allocate_pkey(self, name: str) -> int:
        pkey = next(reversed(self._generated_names), 0) + 1
        while pkey in self._used_pkeys:
            pkey += 1
        if pkey > DEFAULT_PKEY:
            raise OperatorError(f"no P_Key is free for {quote_text(name)}", "Remove some partitions")
        self._generated_names[pkey] = name
        suffix = ", not the default partition's 0x7fff" if name.lower() == "default" else ""
        self.diagnostics.add_warning(
            f"{quote_text(name)} has no P_Key and gets {pkey:#06x}{suffix}; that can change with any edit"
        )
        return pkey

    def _parse_flags(self, line: int, text: str, flags: _Flags, extra_flags: tuple[str, ...] = ()) -> _Flags:
        for word, value in _split_assignments(text):
            with self.diagnostics.capture_errors(line):
                flag = parse_keyword(
                    "Q_Key" if word.lower() == "qkey" else word, (*_GROUP_FLAGS, *extra_flags), "a valid flag"
                )
                if flag in _RULE_FLAGS and flag != word:
                    self.diagnostics.add_warning(f"{quote_text(word)} has no effect, as in OpenSM; write {flag}")
                    continue
                if flag in ("ipoib", "indx0") and value is not None:
                    raise OperatorError(f"{flag} takes no value", f"Write {flag} alone, or leave it out")
                if flag == "ipoib":
                    flags.ipoib = True
                elif flag == "indx0":
                    flags.index0 = True
                elif not value:
                    raise OperatorError(f"{flag} has no value", f"Write {flag}=VALUE")
                elif flag == "defmember":
                    flags.membership = self._parse_membership(value)
                elif flag == "scope":
                    flags.scopes |= {_parse_group_flag(flag, value)}
                else:
                    flags.settings[_GROUP_FLAGS[flag][0]] = _parse_group_flag(flag, value)
        return flags

    def _parse_membership(self, word: str) -> Membership:
        membership = next((each for each in Membership if word and each.startswith(word.lower())), None)
        if membership is None:
            raise build_unknown_word_error("a membership type", word, Membership)
        if word.islower() or membership is Membership.LIMITED:
            return membership
        if not self._warned_of_case:
            self._warned_of_case = True
            self.diagnostics.add_warning(f"{quote_text(word)} means limited, as in OpenSM, which needs lower case")
        return Membership.LIMITED

    def _parse_member(self, guid_or_class: str, word: str | None, default: Membership) -> list[Member]:
        membership = default if word is None else self._parse_membership(word)
        if guid_or_class[:1].isdigit():
            return [Member(parse_guid(guid_or_class), membership)]
        name = parse_keyword(
            guid_or_class, (*PortKeyword, "ALL_VCAS", "NONE"), "a port GUID, which starts with 0x, or a class of ports"
        )
        if name != guid_or_class:
            raise OperatorError(f"OpenSM does not accept {quote_text(guid_or_class)}", "Write a class in upper case")
        if name == "ALL_VCAS":
            self.diagnostics.add_warning(
                "ALL_VCAS is all virtual ports, which are not brought up; it admits no physical port", UNSUPPORTED_KEY
            )
        return [] if name in ("ALL_VCAS", "NONE") else [Member(PortKeyword(name), membership)]

    def _build_broadcast_groups(self, pkey: int, flags: _Flags) -> list[StaticGroup]:
        """Return the IPoIB broadcast groups. Hosts join the link-local one, so it exists whatever `flags.scopes` is."""
        group = StaticGroup.create_broadcast(
            pkey, **flags.settings | {"qkey": flags.settings.get("qkey") or IPOIB_QKEY}
        )
        return _expand_scopes(group, flags.scopes | {LINK_LOCAL}) if flags.ipoib else []

    def _parse_groups(self, line: int, text: str, pkey: int, rule: _Flags) -> list[StaticGroup]:
        address, _, flag_text = text.partition(",")
        mgid = _parse_mgid(address.strip())
        flags = self._parse_flags(line, flag_text, _Flags({"qkey": 0} | rule.settings | {"tclass": 0}, rule.scopes))
        group = StaticGroup(mgid, pkey | FULL_MEMBER, **flags.settings)
        if mgid >> 96 & 0xFFFF in _IP_SIGNATURES and pkey:
            group = _complete_ip_group(group, StaticGroup.create_broadcast(pkey, **rule.settings))
        return _expand_scopes(group, flags.scopes)


def _parse_group_flag(flag: str, text: str) -> int:
    _, maximum, minimum = _GROUP_FLAGS[flag]
    value = parse_number(text, 0xFFFF_FFFF)
    size_by_code: Mapping[int, float] = MTU_BYTES if flag == "mtu" else RATE_GBPS if flag == "rate" else {}
    if value > maximum and (codes := [code for code, size in size_by_code.items() if size == value]):
        raise OperatorError(f"{flag} takes a code, not {value}", f"Write {flag}={codes[0]}")
    return parse_number(text, maximum, minimum)


def _parse_mgid(text: str) -> int:
    try:
        address = IPv6Address(text)
    except AddressValueError:
        raise OperatorError(f"{quote_text(text)} is not a GID", "Write it like an IPv6 address: ff12:401b::1") from None
    if not address.is_multicast:
        raise OperatorError(f"{quote_text(text)} is not a multicast GID", "Start it with ff")
    return int(address)


def _complete_ip_group(group: StaticGroup, broadcast: StaticGroup) -> StaticGroup:
    """Return `group` with its partition's P_Key in the MGID. Its rate and MTU must equal those of `broadcast`."""
    embedded_pkey = group.mgid >> MGID_PKEY_SHIFT & 0xFFFF
    if embedded_pkey not in (0, group.pkey) and group.mgid != StaticGroup.create_broadcast(DEFAULT_PKEY).mgid:
        cause = f"this MGID contains P_Key {embedded_pkey:#06x}, but the partition's is {group.pkey:#06x}"
        raise OperatorError(cause, "Write 0 in the MGID's third field, and it is filled in")
    if (group.rate, group.mtu) != (broadcast.rate, broadcast.mtu):
        remedy = f"Write rate={broadcast.rate},mtu={broadcast.mtu}, or leave them out"
        raise OperatorError(f"IP group has rate={group.rate},mtu={group.mtu}, which differs from its partition", remedy)
    return replace(
        group, mgid=group.mgid ^ (embedded_pkey ^ group.pkey) << MGID_PKEY_SHIFT, qkey=group.qkey or IPOIB_QKEY
    )
