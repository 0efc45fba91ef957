"""Matches log messages by code and text, regardless of where their lines were wrapped.

Text is compared in *normalized* form: lower case, with no white space except after a number that would otherwise
merge with the next word. A line break inside a word or a number then has no effect.
"""

import re
from dataclasses import dataclass, field
from enum import Enum, auto

_END_OF_NUMBER = re.compile(r"((?:\d|0x|:)[a-f]*+)(?!\n[0-9a-f]+\b)\s+(?=[0-9a-f])")
_NUMBER = re.compile(r"\b(?:0x[0-9a-fA-F]+|[0-9a-f]*(?::+[0-9a-f]+){2,}|\d+)\b")
_BREAK_IN_NUMBER = re.compile(r"\b(0x[\da-f]*+|[\da-f]++)\n(?=[\da-fx]+\b)")
MIN_START_LENGTH = 14  # characters; a shorter phrase can match by chance at a line wrap
TEMPLATE_WORD_COUNT, TEMPLATE_KEY_LENGTH = 12, 32


class LogSource(Enum):
    SM = auto()  # also any line whose prefix was removed
    IPOIB = auto()
    SYSTEM = auto()  # the rest of the kernel, and other programs


def normalize_text(text: str) -> str:
    return "".join(_END_OF_NUMBER.sub("\\1\0", text.lower()).split()).replace("*", "").replace("\0", " ")


def join_wrapped_numbers(text: str) -> str:
    return _BREAK_IN_NUMBER.sub(r"\1", text)


@dataclass(frozen=True)
class MessageTemplate:
    """The start of a message with N for each number. Equal for all repeats, regardless of line wrapping."""

    key: str
    text: str = field(compare=False)


def extract_template(origin: str, body: str) -> MessageTemplate:
    words = _NUMBER.sub("N", join_wrapped_numbers(body[:200])).split()
    prefix = f"{origin}: " if origin else ""
    suffix = " ..." if len(words) > TEMPLATE_WORD_COUNT else ""
    text = prefix + " ".join(words[:TEMPLATE_WORD_COUNT]) + suffix
    return MessageTemplate(origin + "".join(words)[:TEMPLATE_KEY_LENGTH], text)


@dataclass(frozen=True, eq=False)
class MessagePattern:
    """Identifies one log message. OpenSM reuses its error codes, so the text must match as well."""

    codes: str  # matches any of these, or no code: early versions had none, and excerpts may omit them
    phrases: str  # the start of the text; "|" separates alternatives, and "..." is a wildcard
    continuations: tuple[MessagePattern, ...] = ()  # later messages from the same thread about the same event
    chained: bool = False  # one event logs several of the phrases, as the error propagates through the layers
    source: LogSource = LogSource.SM
    verbose: bool = False  # relevant although it is logged at a verbose level

    def build_regex(self) -> str:
        return "|".join(
            ".{0,200}?".join(" ?".join(map(re.escape, part.lower().split())) for part in phrase.split("..."))
            for phrase in self.phrases.split("|")
        )

    def build_start_regexes(self) -> list[str]:
        """Return regexes for the first words, which mark the start of a record that has no prefix."""
        starts = (phrase.partition("...")[0] for phrase in self.phrases.split("|"))
        distinctive_starts = (
            start for start in starts if " " in start and (len(start) >= MIN_START_LENGTH or not self.codes)
        )
        return [r"\s+".join(map(re.escape, start.split()[:4])) for start in distinctive_starts]
