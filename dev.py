#!/usr/bin/env python3
"""Run ibweave from a checkout, on a machine that has only Python 3.15 or newer.

    python3 dev.py demo [FLAG...]        bring up a simulated 648-host fabric
    python3 dev.py test [ARG...]         fetch the reference tools and run the tests
    python3 dev.py kernel-test [ARG...]  run the tests on Linux's InfiniBand stack, in QEMU
    python3 dev.py lint                  ruff, strict mypy and the import rules
    python3 dev.py bench [ARG...]        benchmark ibweave against OpenSM

The locked dependencies go into .venv, and uv, which installs them, into .tools.
"""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
TOOLS, BIN = ROOT / ".tools", ROOT / ".venv" / "bin"
PYTHON = BIN / "python"
UV = "uv==0.14.1"

FETCH_REFERENCE_TOOLS = [PYTHON, "-m", "lab.reference_tools"]
DEMO_FLAGS = ["--listen", "0"] if sys.stdin.isatty() else ["--once"]  # non-interactive: exit after one sweep
TASKS = {
    "demo": [[BIN / "ibweave", "run", "--sim", "fattree2 36", *DEMO_FLAGS]],
    "test": [FETCH_REFERENCE_TOOLS, [BIN / "pytest", "-n", "auto", "--dist", "worksteal"]],
    "kernel-test": [FETCH_REFERENCE_TOOLS, [PYTHON, "-m", "lab.kernel.image"], [PYTHON, "-m", "lab.kernel"]],
    "lint": [[BIN / "ruff", "check"], [BIN / "ruff", "format", "--check"], [BIN / "mypy"], [BIN / "lint-imports"]],
    "bench": [FETCH_REFERENCE_TOOLS, [PYTHON, "-m", "lab.bench"]],
}


def run_command(command):
    with subprocess.Popen(command, cwd=ROOT) as process:
        while process.returncode is None:
            try:
                process.wait()
            except KeyboardInterrupt:
                continue  # the child process also received SIGINT, and handles it
    if process.returncode:
        sys.exit(process.returncode)


def install_dependencies(development):
    uv = TOOLS / "bin" / "uv"
    if not uv.exists():
        print("Installing the dependencies, once.", flush=True)
        run_command([sys.executable, "-m", "venv", TOOLS])
        run_command([TOOLS / "bin" / "pip", "install", "--quiet", UV])
    groups = ["--group", "dev"] if development else []
    run_command(
        [uv, "sync", "--quiet", "--frozen", "--inexact", "--compile-bytecode", "--python", sys.executable, *groups]
    )


if __name__ == "__main__":
    if sys.version_info < (3, 15) or len(sys.argv) < 2 or sys.argv[1] not in TASKS:
        sys.exit(__doc__)
    *steps, last_step = TASKS[sys.argv[1]]
    install_dependencies(development=sys.argv[1] != "demo")
    for step in [*steps, last_step + sys.argv[2:]]:
        run_command(step)
