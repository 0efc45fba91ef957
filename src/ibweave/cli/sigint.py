"""SIGINT handling for commands that may be JIT-compiling, and need no cleanup."""

import signal

import click


def exit_on_sigint() -> None:
    """A KeyboardInterrupt inside the compiler is swallowed, or waits for its thread, or ends in a traceback."""
    previous = signal.signal(signal.SIGINT, signal.SIG_DFL)
    click.get_current_context().call_on_close(lambda: signal.signal(signal.SIGINT, previous))
