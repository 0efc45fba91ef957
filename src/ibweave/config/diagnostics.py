"""Collects errors and warnings. Parsers continue after an error, so that one run reports all of them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from ibweave.config.error_codes import SUSPICIOUS_SETTING
from ibweave.events.error_code import ErrorCode
from ibweave.util.errors import FileError, OperatorError
from ibweave.util.formatting import escape_control_characters

MAX_ERRORS = 50  # per file; more suggests that the path names the wrong file
MAX_WARNINGS = 500
MAX_QUOTED_LENGTH = 60

# Keys, values and port classes that widen access or remove a check. None is suggested for a misspelt word.
_NEVER_SUGGESTED = frozenset((
    "ALL", "ALL_CAS", "ALL_VCAS", "ALL_SWITCHES", "ALL_ROUTERS", "full", "both", "off",
    "no_partition_enforcement", "allow_both_pkeys", "allow_credit_loops", "ignore_other_sm",
))  # fmt: skip


@dataclass(frozen=True)
class ConfigWarning:
    code: ErrorCode
    text: str


class FileErrors(FileError):
    """A list of errors. The inherited FileError attributes are those of the first."""

    def __init__(self, errors: Sequence[FileError]) -> None:
        super().__init__(errors[0].path, errors[0].line, "", errors[0].remedy)
        self.errors = tuple(errors)
        self.cause = errors[0].cause

    def __str__(self) -> str:
        return "\n".join(map(str, self.errors))


class Diagnostics:
    """The errors and warnings of one file."""

    def __init__(self, path: Path | str) -> None:
        self.path = path
        self.line: int | None = None
        self.errors: list[FileError] = []
        self.warnings: list[ConfigWarning] = []

    @contextmanager
    def capture_errors(self, line: int | None) -> Iterator[None]:
        """Record an OperatorError raised in the block as an error at `line`, and continue after the block."""
        self.line = line
        try:
            yield
        except FileErrors:
            raise
        except OperatorError as error:
            self.add_error(line, error.cause, error.remedy)

    def add_error(self, line: int | None, cause: str, remedy: str) -> None:
        self.errors.append(FileError(self.path, line, cause, remedy))
        if len(self.errors) >= MAX_ERRORS:
            self.errors.append(FileError(self.path, None, "has too many errors", "Check that the path is correct"))
            self.raise_errors()

    def add_warning(self, text: str, code: ErrorCode = SUSPICIOUS_SETTING) -> None:
        if len(self.warnings) < MAX_WARNINGS:
            self.warnings.append(ConfigWarning(code, f"{self.path}{f':{self.line}' if self.line else ''}: {text}"))

    def raise_errors(self) -> None:
        if self.errors:
            raise FileErrors(self.errors)


def iter_content_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield (line number, content) for each non-empty line, without its comment and surrounding white space."""
    for line_number, line in enumerate(text.split("\n"), 1):
        if content := line.partition("#")[0].strip():
            yield line_number, content


def quote_text(text: str) -> str:
    return f"'{escape_control_characters(text[:MAX_QUOTED_LENGTH])}{'...' if len(text) > MAX_QUOTED_LENGTH else ''}'"


def find_closest_match(word: str, candidates: Iterable[str], min_similarity: float = 0.7) -> str | None:
    by_lower_case = {name.lower(): name for name in candidates}
    matches = get_close_matches(word[:MAX_QUOTED_LENGTH].lower(), by_lower_case, 1, min_similarity)
    return by_lower_case[matches[0]] if matches else None


def is_safe_to_suggest(word: str | None) -> bool:
    return word is not None and word not in _NEVER_SUGGESTED


def build_unknown_word_error(expected_kind: str, word: str, candidates: Iterable[str]) -> OperatorError:
    names = list(candidates)
    suggestion = find_closest_match(word, names)
    choices = (
        f"Write one of: {', '.join(map(escape_control_characters, names[:20]))}" if names else "Define it, or remove it"
    )
    return OperatorError(
        f"{quote_text(word)} is not {expected_kind}",
        f"Perhaps you meant {quote_text(suggestion)}" if suggestion and is_safe_to_suggest(suggestion) else choices,
    )
