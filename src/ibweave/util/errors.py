"""Errors that an operator can fix. Commands print these without a traceback."""

from pathlib import Path


class OperatorError(Exception):
    """An error with a `cause` and a `remedy`."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}. {remedy}.")
        self.cause, self.remedy = cause, remedy


class FileError(OperatorError):
    """An error in the file `path`, at `line` if it is specific to one line."""

    def __init__(self, path: Path | str, line: int | None, cause: str, remedy: str) -> None:
        super().__init__(f"{path}{f':{line}' if line else ''}: {cause}", remedy)
        self.path, self.line = path, line
