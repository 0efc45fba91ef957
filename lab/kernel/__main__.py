"""Run tests/kernel in QEMU guests, one for each fabric, in parallel. Other arguments are passed to pytest."""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lab.kernel.image import SEARCH_PATH, GuestImage, get_guest_image
from lab.reference_tools import CACHE, get_reference_tools

ROOT = Path(__file__).resolve().parents[2]
FABRICS = {  # by name: the simulator's specification, and the hosts that get a kernel HCA
    "pair": ("pair", "host0 host1"),
    "fattree": ("fattree2 4", "host0 host1 host7"),
}
GUEST_TIMEOUT_S = 900  # the only limit in the host's time
# Numba keys its cache by CPU, so the host and the guests all compile for a generic one.
NUMBA_ENVIRONMENT = {"NUMBA_CACHE_DIR": str(CACHE / "numba"), "NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
QEMU_OPTIONS = (
    "-accel tcg -cpu Nehalem -smp 1 -m 2G -nodefaults -nic none -display none -serial stdio -no-reboot"
    " -icount shift=0"  # an instruction takes 1 ns of guest time, however busy the host is
)
KERNEL_OPTIONS = "console=ttyS0 quiet panic=-1 mitigations=off tsc=reliable cryptomgr.notests"
# tests/conftest.py and the installed plugins take long to import under emulation, and the guest needs none of them.
PYTEST_OPTIONS = (
    "tests/kernel --confcutdir tests/kernel --config-file tests/kernel/pytest.ini --disable-plugin-autoload"
)


def compile_routing_code() -> None:
    """Fill the guests' Numba and bytecode caches on the host, which is many times faster."""
    code = "from ibweave.routing.api import preload_kernels; preload_kernels()"
    subprocess.run([sys.executable, "-c", code], env=os.environ | NUMBA_ENVIRONMENT, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", ROOT / "src", ROOT / "lab/kernel"], check=True)


def build_guest_script(fabric_name: str, sm_name: str, pytest_arguments: list[str]) -> str:
    tools_environment = get_reference_tools().build_environment()
    specification, host_names = FABRICS[fabric_name]
    environment = NUMBA_ENVIRONMENT | {
        "PATH": f"{Path(sys.executable).parent}:{tools_environment['PATH']}:{SEARCH_PATH}",
        "LD_LIBRARY_PATH": tools_environment["LD_LIBRARY_PATH"],
        "KERNEL_LAB_FABRIC": specification,
        "KERNEL_LAB_HOSTS": host_names,
        "KERNEL_LAB_SM": sm_name,
    }
    commands = [
        shlex.join(["export", *(f"{name}={value}" for name, value in environment.items())]),
        shlex.join(["cd", str(ROOT)]),
        "mkdir /run/logs",  # in memory: a write over 9p would wait for the host
        shlex.join([sys.executable, "-m", "pytest", *PYTEST_OPTIONS.split(), *pytest_arguments]) + " 2>&1 | cat",
        "echo ${PIPESTATUS[0]} > /run/out/status",
        "cp /run/logs/* /run/out",
    ]
    return "\n".join(commands) + "\n"


def run_guest(image: GuestImage, script: str, output_directory: Path) -> bool:
    """Boot a guest that runs `script`, and print its console. Return whether the tests passed."""
    output_directory.mkdir()
    (output_directory / "command.sh").write_text(script)
    command = [
        *("timeout", "--foreground", str(GUEST_TIMEOUT_S), "qemu-system-x86_64", *QEMU_OPTIONS.split()),
        *("-kernel", image.kernel, "-initrd", image.initramfs, "-append", KERNEL_OPTIONS),
        *("-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"),
        *("-virtfs", f"local,path={output_directory},mount_tag=out,security_model=none"),
    ]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, errors="replace") as qemu:
        for line in qemu.stdout:
            print(f"{output_directory.name:8}| {line.rstrip()}", flush=True)
    status_path = output_directory / "status"
    if not status_path.exists():
        print(f"{output_directory.name}: the guest crashed or timed out; QEMU's exit status is {qemu.returncode}.")
        return False
    return int(status_path.read_text()) == 0


def main() -> None:
    parser = argparse.ArgumentParser(prog="dev.py kernel-test", description=__doc__, allow_abbrev=False)
    parser.add_argument("--fabric", choices=FABRICS, help="boot only this guest")
    parser.add_argument("--sm", choices=("ibweave", "opensm"), default="ibweave", help="opensm is the control")
    parser.add_argument("--keep-logs", action="store_true", help="keep the logs even if the tests pass")
    options, pytest_arguments = parser.parse_known_args()
    if options.sm == "ibweave":
        compile_routing_code()
    output_directory = Path(tempfile.mkdtemp(prefix="ibweave-kernel-"))

    def run_fabric(name: str) -> bool:
        script = build_guest_script(name, options.sm, pytest_arguments)
        return run_guest(get_guest_image(), script, output_directory / name)

    with ThreadPoolExecutor() as executor:
        results = list(executor.map(run_fabric, [options.fabric] if options.fabric else FABRICS))
    if all(results) and not options.keep_logs:
        shutil.rmtree(output_directory)
    else:
        print(f"The logs are in {output_directory}.")
    if not all(results):
        sys.exit("Kernel tests failed. To tell an SM fault from a lab fault, run them again with --sm opensm.")


if __name__ == "__main__":
    main()
