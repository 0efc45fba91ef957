"""Splits text into records, each of one message and the surviving parts of its prefix.

A record extends to the start of the next, so it may span lines or share a line. Every part of a prefix is optional,
and any one part is sufficient to start a record.
"""

import html
import itertools
import quopri
import re
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import NamedTuple

from ibweave.log_analyzer.parsing.message_patterns import (
    LogSource,
    MessagePattern,
    MessageTemplate,
    extract_template,
    normalize_text,
)
from ibweave.log_analyzer.parsing.prefilter import NoiseClass
from ibweave.log_analyzer.parsing.timestamps import (
    FRACTION_AND_ZONE_PATTERN,
    MONTHS,
    TIMESTAMP_PATTERN,
    LogTimestamp,
    parse_timestamp,
)
from ibweave.log_analyzer.rules import MESSAGES
from ibweave.log_analyzer.rules.state_changes import ROUTE, SMP_DUMP

MAX_RECORD_LENGTH = 4000  # characters; an SMP dump has about 1,500
ERROR_LEVEL, INFO_LEVEL, DEFAULT_LEVELS = 0x01, 0x02, 0x83

_SM_PROGRAMS = r"(?i:opensmd?|ibweave|nvlsm)"
_INTERFACE = r"(?:ib[a-z]{0,2}\d[\w.]{0,12}|mlx\d_ib\d[\w.]{0,8})"
_THREAD = r"\[[0-9A-Fa-f]{3,16}\]"
_START_PATTERNS = "|".join(sorted({opening for message in MESSAGES for opening in message.build_start_regexes()}))
_PREFIX = re.compile(
    rf"""\n[ \t]*+ (?=\S)
    (?: (?P<stamp>{TIMESTAMP_PATTERN}) {FRACTION_AND_ZONE_PATTERN} \s* )?
    (?: (?: (?P<host>[\w.-]{{1,80}})\ )??
        (?P<program> {_SM_PROGRAMS} | kernel | (?(stamp) (?!{_INTERFACE}:) [a-zA-Z][\w./-]{{0,40}} (?=\[\d) | (?!) ) )
        (?:\[\d+\])? :\s+ (?: (?:{TIMESTAMP_PATTERN}) \s* )? )?
    (?: (?:[\d:]{{2,8}}\ )?? (?:\d{{6}}\s+)? (?P<thread>{_THREAD}) \s* (?=0\n?x|-) )?
    (?: (?:0\n?x\n?(?P<level>\w\n?\w)\s+)? (?P<arrow>->) \s* )?
    (?: (?(arrow)|(?!)) (?!FATAL|Error|IW\d) [a-zA-Z0-9.-]{{1,40}} :\s+ )?  # the log_prefix option
    (?: (?P<interface>{_INTERFACE}) :\s+ )?
    (?: (?P<function> (?=[a-z0-9\n]{{0,20}}_) [a-z_]\w{{0,60}}+ (?:\n\w{{0,60}}+)? ) \ ?:\s+ )?
    (?: (?:PerfMgr:\s+)? E\n?R\n?R\s* (?P<code>(?:[0-9A-FO]\n?){{4}}) :?\s*
      | (?<!Cleared\n) (?:(?:ERR|WARN)\s+)? (?P<own_code>IW\d{{3}}):\s* )?
    (?(stamp)| (?(program)| (?(arrow)| (?(interface)| (?(function)| (?(code)| (?(own_code)|
        (?= \#\d+\s | {_START_PATTERNS} ) )))))))""",
    re.VERBOSE,
)
_INLINE_TIMESTAMP = re.compile(rf"(?=[A-Z\[2])(?:{TIMESTAMP_PATTERN})")
_INLINE_PREFIX = re.compile(
    rf" (?=[\[0a-z_#])(?=(?:{_THREAD} ?)(?:0x\w\w )?->|0x\w\w ->|\w+: ERR |{_INTERFACE}: |#\d+ +(?:0x|<|\w+ \())"
)
_QUOTE_MARKS = re.compile(rf"\n(?:[ \t]*[>|](?: ?[>|])* ?|[\w./:-]{{1,200}}: ?(?=(?:{'|'.join(MONTHS)}) ))")
_FORMER_LINE_BREAK = re.compile(r" >(?: ?>)* ")
_END_OF_LOG_TEXT = re.compile(r"\n(?: *\n|-- ?\n|[-_=]{4}|```)")  # an empty line or a separator ends the log text
_ANSI_ESCAPE = re.compile(r"\x1b\[[\d;]*[mK]")
_QUOTED_PRINTABLE = re.compile(rb"=(?:3D|A0|20\n)")
_ERROR_KEYWORD = re.compile(r".{0,40}?(?:error|fail|cannot|can't|couldn't|unableto|fatal)")


class RecordContent(NamedTuple):
    """The content of a record, independent of its source and time."""

    message: MessagePattern | None  # None if no pattern matches
    text: str  # normalized
    template: MessageTemplate


class LogRecord(NamedTuple):
    timestamp: LogTimestamp
    host: str
    thread: str
    source: LogSource
    level: int | None
    interface: str
    function: str
    code: str
    body: str
    content: RecordContent
    raw: str
    has_known_prefix: bool  # the prefix or the code shows that it is from an SM or from IPoIB

    @property
    def is_error(self) -> bool:
        if self.level is not None and self.level & ERROR_LEVEL:
            return True
        below_default = self.level is not None and not self.level & 0x80
        return bool(
            self.code or (self.has_known_prefix and not below_default and _ERROR_KEYWORD.match(self.content.text))
        )

    @property
    def is_noise(self) -> bool:
        """Whether this is verbose output with no diagnostic value."""
        verbose = self.level is None or not self.level & DEFAULT_LEVELS
        return verbose and self.content.message is None and not self.is_error


class RecordParser:
    def __init__(self, file_mtime: float, sequence_numbers: Iterator[int] | None = None) -> None:
        self._file_mtime = file_mtime
        self._sequence_numbers = sequence_numbers or itertools.count()
        self._pending_text = "\n"
        self._seconds = 0

    def parse_block(self, block: bytes) -> Iterator[LogRecord]:
        """Yield the records that `block` completes."""
        text = _strip_mail_quoting(self._pending_text + _decode_block(block))
        text = _INLINE_PREFIX.sub("\n", _INLINE_TIMESTAMP.sub(_insert_line_break, text))
        last_prefix = None
        for prefix in _PREFIX.finditer(text):
            if last_prefix:
                yield self._build_record(last_prefix, prefix.start())
            last_prefix = prefix
        if last_prefix and len(text) - last_prefix.start() > MAX_RECORD_LENGTH:
            yield self._build_record(last_prefix, len(text))
            last_prefix = None
        self._pending_text = text[last_prefix.start() :] if last_prefix else text[-200:]

    def flush_record(self) -> Iterator[LogRecord]:
        if last_prefix := _PREFIX.search(self._pending_text):
            yield self._build_record(last_prefix, len(self._pending_text))

    def _build_record(self, prefix: re.Match[str], end: int) -> LogRecord:
        timestamp_text, host, program, thread, level_text, arrow, interface, function, code, ibweave_code = (
            prefix.groups("")
        )
        body = prefix.string[prefix.end() : min(end, prefix.end() + MAX_RECORD_LENGTH)]
        if "\n" in body and "dump" not in body[:20]:
            body = _END_OF_LOG_TEXT.split(body, 1)[0]
        self._seconds, time_text = (
            parse_timestamp(timestamp_text, self._file_mtime) if timestamp_text else (self._seconds, "")
        )
        is_from_sm = bool(arrow or re.fullmatch(_SM_PROGRAMS, program))
        if is_from_sm:
            source = LogSource.SM
        elif interface:
            source = LogSource.IPOIB
        else:
            source = LogSource.SYSTEM if program else LogSource.SM
        level = _parse_log_level(level_text)
        code = ibweave_code or code.replace("\n", "").replace("O", "0")
        function = function.replace("\n", "")
        content = _parse_content(source, code, function, body, level is not None and not level & DEFAULT_LEVELS)
        raw = prefix.string[prefix.start() : prefix.end()] + body
        timestamp = LogTimestamp(self._seconds, next(self._sequence_numbers), time_text)
        has_known_prefix = is_from_sm or bool(interface or code)
        return LogRecord(
            timestamp, host, thread, source, level, interface, function, code, body, content, raw, has_known_prefix
        )


def classify_noise(line: bytes) -> NoiseClass | None:
    """Classify `line` for the prefilter; return None if it must be kept.

    In a log without levels, only the surrounding records distinguish a routine dump from the dump of an error.
    """
    parser = RecordParser(0)
    records = [*parser.parse_block(line), *parser.flush_record()]
    if len(records) != 1:
        return None
    is_context = records[0].level is None and records[0].content.message in (ROUTE, SMP_DUMP)
    return NoiseClass(records[0].content.template, is_context) if is_context or records[0].is_noise else None


def _decode_block(block: bytes) -> str:
    block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if _QUOTED_PRINTABLE.search(block) or (b"=\n" in block and b"quoted-printable" in block):
        block = quopri.decodestring(block)
    text = _ANSI_ESCAPE.sub("", block.decode("utf-8-sig", "replace")).replace("\xa0", " ").replace("\ufffd", " ")
    return html.unescape(text) if "-&gt;" in text else text


def _strip_mail_quoting(text: str) -> str:
    text = text.replace(" -\n> > ", " -> ").replace(" -\n> ", " -> ")  # a line wrapped inside the arrow
    return _FORMER_LINE_BREAK.sub("\n", _QUOTE_MARKS.sub("\n", text))


def _insert_line_break(match: re.Match[str]) -> str:
    return match[0] if match.string[match.start() - 1] == "\n" else "\n" + match[0]


@lru_cache(maxsize=256)
def _parse_log_level(text: str) -> int | None:
    digits = text.replace("\n", "")
    return int(digits, 16) if re.fullmatch("[0-9a-fA-F]{2}", digits) else None


@lru_cache(maxsize=4096)
def _parse_content(source: LogSource, code: str, function: str, body: str, verbose: bool) -> RecordContent:
    text = normalize_text(body)
    pattern, messages = _compile_candidates(source, code, verbose)
    match = pattern.match(text)
    template = extract_template(" ".join(filter(None, [function, code])), body)
    return RecordContent(messages[match.lastindex - 1] if match and match.lastindex else None, text, template)


@cache
def _compile_candidates(source: LogSource, code: str, verbose: bool) -> tuple[re.Pattern[str], list[MessagePattern]]:
    messages = [
        message
        for message in MESSAGES
        if (not code or code in message.codes.split())
        and (message.verbose or not verbose)
        # A kernel line without its prefix is classified as an SM line.
        and (message.source is source or (message.source, source) == (LogSource.SYSTEM, LogSource.SM))
    ]
    return re.compile("|".join(f"({message.build_regex()})" for message in messages)), messages
