"""OpenSM's command-line flags, generated from the table of configuration keys."""

from collections.abc import Callable, Iterator
from functools import wraps
from pathlib import Path
from typing import Any

import click

from ibweave.config.diagnostics import FileErrors
from ibweave.config.loader import ConfigLoader
from ibweave.config.options import KEYS
from ibweave.config.parsers.opensm_conf import contains_secrets, format_opensm_conf, parse_value
from ibweave.config.unsupported_options import UNSUPPORTED_FLAGS
from ibweave.config.value_parsers import BOOLEAN, PATH
from ibweave.util.errors import FileError, OperatorError
from ibweave.util.files import replace_file

_ALWAYS_HEXADECIMAL = ("guid", "subnet_prefix", "sm_key")  # as flags, though not in the file
_DEBUG_KEYS = {0: "ignore_other_sm", 3: "disable_multicast"}
_STREAMS = {"-": "stdout", "stdout": "stdout", "stderr": "stderr"}


class GetoptCommand(click.Command):
    """Like getopt_long_only, accepts a long flag after one dash or two, and by any unambiguous prefix."""

    allow_extra_args = True  # so that they can be rejected with a hint

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [param for param in self.get_params(ctx) if isinstance(param, click.Option)]
        by_flag = {flag: option for option in options for flag in option.opts + option.secondary_opts}
        extra = super().parse_args(ctx, list(_expand_flags(iter(args), by_flag)))
        if extra and not ctx.resilient_parsing:
            ctx.fail(f"Unexpected argument {extra[0]!r}. A value with spaces, such as a shape, needs quotes.")
        return extra


def _expand_flags(tokens: Iterator[str], options: dict[str, click.Option]) -> Iterator[str]:
    def takes_value(flag: str) -> bool:
        return flag in options and not (options[flag].is_flag or options[flag].count)

    for token in tokens:
        name, equals, value = token.partition("=")
        prefix = "--" + name.lstrip("-")
        matches = {option: flag for flag, option in options.items() if flag.startswith(prefix)}
        value_follows = False
        if token == "--":
            yield from (token, *tokens)
        elif token == "-?":
            yield "--help"
        elif name.startswith("-") and len(name) > 2 and (prefix in options or len(matches) == 1):
            flag = prefix if prefix in options else matches.popitem()[1]
            value_follows = takes_value(flag) and not equals
            yield flag + equals + value
        else:
            value_indexes = [index for index, letter in enumerate(token) if takes_value(f"-{letter}")]
            value_follows = (
                token.startswith("-") and not token.startswith("--") and value_indexes[:1] == [len(token) - 1]
            )
            yield token
        if value_follows and (next_token := next(tokens, None)) is not None:
            yield next_token


def _parse_flag_value(name: str, text: str) -> object:
    if name in _ALWAYS_HEXADECIMAL and not text.lower().startswith("0x"):
        text = f"0x{text}"
    if name == "log_file" and text in _STREAMS:
        return Path(_STREAMS[text])
    try:
        value = parse_value(name, text)
    except OperatorError as error:
        message = f"{error}{_suggest_path_flag(name, text)}"
        raise click.BadParameter(message, param_hint=KEYS[name].flags.split()) from None
    return value.absolute() if isinstance(value, Path) else value  # a daemon leaves its directory before a reload


def _suggest_path_flag(name: str, text: str) -> str:
    """Return a hint if `text` looks like a file, and the flag of key `name` takes one in its other letter case."""
    other_flag = KEYS[name].flags.split()[0].swapcase()
    path_flags = {"-F", *(flag for key in KEYS.values() if key.syntax is PATH for flag in key.flags.split())}
    is_path = "." in text or "/" in text
    return f" For a file, perhaps you meant {other_flag}." if other_flag in path_flags and is_path else ""


def _build_key_options() -> Iterator[Callable[[Any], Any]]:
    for name, key in KEYS.items():
        if key.flags:
            settings: dict[str, Any] = {"is_flag": True}
            if key.syntax is not BOOLEAN:  # a repeat overrides a value, but must not hide that it is invalid
                settings = {"metavar": key.syntax.metavar, "multiple": True}
            yield click.option(*key.flags.split(), name, help=f"{key.summary}.", **settings)
    for name, (flags, implied_value) in UNSUPPORTED_FLAGS.items():
        yield click.option(*flags.split(), name, is_flag=implied_value is not None, hidden=True)


def _pop_flags(arguments: dict[str, Any]) -> dict[str, object]:
    """Remove OpenSM's flags from a command's arguments, and return those that were given, by key."""
    flags: dict[str, object] = {}
    for name, key in KEYS.items():
        if not key.flags or not (given := arguments.pop(name)):
            continue
        if key.syntax is BOOLEAN:
            flags[name] = key.flag_sets
        else:
            for text in given:
                flags[name] = _parse_flag_value(name, text)
    for name, (_, implied_value) in UNSUPPORTED_FLAGS.items():
        if (given := arguments.pop(name)) not in (None, False):
            flags[name] = implied_value or given
    flags |= {_DEBUG_KEYS[level]: True for level in arguments.pop("debug") if level in _DEBUG_KEYS}
    if arguments.pop("log_everything"):
        flags["log_flags"] = 0xFF
    if verbosity := arguments.pop("verbose"):
        flags["verbose"] = verbosity
    return flags


def _create_config(target: Path, config: Path | None, flags: dict[str, object]) -> None:
    loader = ConfigLoader(config, flags)
    if loader.errors:
        raise FileErrors(loader.errors)
    for warning in loader.warnings:
        click.echo(f"warning {warning.code}: {warning.text}", err=True)
    text = format_opensm_conf(loader.explicit_options, loader.settings.unsupported)
    if str(target) in ("-", "/dev/stdout"):
        click.echo(text, nl=False)
        return
    try:
        if target.exists() and not target.is_file():  # a device or a pipe must not be replaced
            target.write_text(text)
        else:
            mode = 0o600 if contains_secrets(loader.explicit_options, loader.settings.unsupported) else 0o644
            replace_file(target.resolve(), text.encode(errors="surrogateescape"), mode)
    except OSError as error:
        raise FileError(target, None, f"cannot be written ({error.strerror})", "Check the path and its mode") from error


def add_opensm_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Add OpenSM's flags to a `GetoptCommand`, and call it with the `config` and `flags` for `load_configuration`."""

    @wraps(command)
    def run_with_flags(config: Path | None, create_config: Path | None, **arguments: Any) -> None:
        config, flags = config and config.absolute(), _pop_flags(arguments)
        if create_config:
            _create_config(create_config, config, flags)
        else:
            command(config=config, flags=flags, **arguments)

    path_type = click.Path(path_type=Path, readable=False)
    options = [
        click.option("-F", "--config", type=path_type, help="The opensm.conf to read, if not the default one."),
        click.option("-c", "--create-config", type=path_type, help="Write these settings as an opensm.conf, and exit."),
        *_build_key_options(),
        click.option("-v", "--verbose", count=True, help="Log one level more."),
        click.option("-V", "--V", "log_everything", is_flag=True, help="Log everything."),
        click.option("-d", "--debug", type=int, multiple=True, help="0 ignores other SMs; 3 disables multicast."),
        click.version_option(package_name="ibweave", prog_name="ibweave"),
    ]
    for option in reversed(options):
        run_with_flags = option(run_with_flags)
    return run_with_flags
