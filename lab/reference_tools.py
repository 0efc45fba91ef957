"""Fetch the reference tools into a per-user cache: `python -m lab.reference_tools`.

They are Debian's ibsim, infiniband-diags, OpenSM, ibutils, promtool, etcd and Slurm. Packages are unpacked and
never installed, because an installed opensm starts automatically on a real fabric. apt runs with a private
state directory, which needs no root privileges and does not list this machine's installed packages.
"""

import ctypes
import fcntl
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

PACKAGES = ("ibsim-utils", "infiniband-diags", "opensm", "ibutils")
PROMTOOL_PACKAGES = ("promtool", "prometheus")  # older releases keep the tool in the server's package
SLURM_PACKAGES = ("slurmctld", "slurm-client", "slurm-wlm-basic-plugins")
SHIM_SOURCE = Path(__file__).with_name("kernel_mads.c")
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ibweave-lab"

APT_CONFIG = """
Dir::State "{state}";
Dir::State::status "{state}/status";
Dir::Cache "{state}";
Dir::Cache::pkgcache "pkgcache.bin";
APT::Install-Recommends "false";
Acquire::Languages "none";
Acquire::Retries "3";
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
"""


@dataclass(frozen=True)
class ReferenceTools:
    root: Path  # the unpacked packages
    shim: Path  # kernel_mads.c, compiled
    etcd: Path  # the server's executable
    slurm: Path  # the unpacked SLURM_PACKAGES

    @property
    def ready(self) -> bool:
        return self.root.is_dir() and self.shim.is_file() and self.etcd.is_file() and self.slurm.is_dir()

    @property
    def preload(self) -> str:
        """The LD_PRELOAD that attaches a program to ibsim."""
        return f"{self.shim}:{next(self.root.glob('usr/lib/**/libumad2sim.so'))}"

    def build_environment(self) -> dict[str, str]:
        """Return this process's environment, with the tools and their libraries first on the search paths."""
        library_paths = [*self.root.glob("usr/lib/*/lib*.so.*"), *self.root.glob("lib/*/lib*.so.*")]
        libraries = sorted({str(path.parent) for path in library_paths})
        programs = [f"{self.root}/usr/sbin", f"{self.root}/usr/bin", os.environ["PATH"]]
        return os.environ | {"PATH": ":".join(programs), "LD_LIBRARY_PATH": ":".join(libraries)}

    def run(self, *command: str | Path, input: str = "") -> subprocess.CompletedProcess[str]:
        """Run a tool that needs no fabric, such as promtool or ibdmchk."""
        return subprocess.run(command, env=self.build_environment(), input=input, capture_output=True, text=True)

    def load_library(self, name: str) -> ctypes.CDLL:
        """Load "ibumad" or "ibmad" into this process."""
        if name != "ibumad":
            self.load_library("ibumad")  # the dynamic loader does not search the cache
        return ctypes.CDLL(str(min(self.root.glob(f"usr/lib/*/lib{name}.so.*"))))


def get_reference_tools() -> ReferenceTools:
    """Return the tools' cache paths, which may not exist yet. They are per platform: a home directory may be shared."""
    machine = repr((platform.machine(), platform.libc_ver())).encode()
    packages = hashlib.sha256(machine + repr(PACKAGES).encode()).hexdigest()[:12]
    source = hashlib.sha256(machine + SHIM_SOURCE.read_bytes()).hexdigest()[:12]
    platform_id = hashlib.sha256(machine).hexdigest()[:12]
    return ReferenceTools(
        CACHE / f"packages-{packages}",
        CACHE / f"kernel_mads-{source}.so",
        CACHE / f"etcd-{platform_id}",
        CACHE / f"slurm-{platform_id}",
    )


def create_apt(work_directory: Path) -> Callable[..., str]:
    """Return a function that runs an apt program in `work`, with current package lists."""
    for directory in ("lists/partial", "archives/partial", "root"):
        (work_directory / directory).mkdir(parents=True)
    (work_directory / "status").touch()
    (work_directory / "apt.conf").write_text(APT_CONFIG.format(state=work_directory))

    def run_apt(program: str, *arguments: str) -> str:
        command = [program, "-q", "-c", "apt.conf", *arguments]
        env = os.environ | {"LC_ALL": "C"}
        return subprocess.run(command, cwd=work_directory, env=env, capture_output=True, text=True, check=True).stdout

    run_apt("apt-get", "update")
    return run_apt


def extract_packages(work_directory: Path) -> Path:
    for package in work_directory.glob("*.deb"):
        subprocess.run(
            ["dpkg-deb", "--extract", package, work_directory / "root"], capture_output=True, text=True, check=True
        )
    return work_directory / "root"


def list_required_libraries(run_apt: Callable[..., str], required_packages: Sequence[str]) -> list[str]:
    def resolve_dependencies(*packages: str) -> set[str]:
        return set(re.findall(r"^Inst (\S+)", run_apt("apt-get", "install", "--simulate", *packages), re.M))

    # apt's own dependencies, the C library above all, are already installed and must not be shadowed.
    dependencies = resolve_dependencies("apt", *required_packages) - resolve_dependencies("apt")
    return [name for name in dependencies if name.startswith("lib") and not name.startswith("libperl")]


def unpack_packages(work_directory: Path) -> Path:
    print("Fetching the reference tools, once.", flush=True)
    run_apt = create_apt(work_directory)
    libraries = list_required_libraries(run_apt, PACKAGES)
    promtool = [name for name in PROMTOOL_PACKAGES if name in run_apt("apt-cache", "pkgnames", name).split()][:1]
    run_apt("apt-get", "download", *PACKAGES, *libraries, *promtool)
    return extract_packages(work_directory)


def unpack_etcd(work_directory: Path) -> Path:
    print("Fetching etcd, once.", flush=True)
    run_apt = create_apt(work_directory)
    run_apt("apt-get", "download", "etcd-server")
    return extract_packages(work_directory) / "usr/bin/etcd"


def unpack_slurm(work_directory: Path) -> Path:
    print("Fetching Slurm, once.", flush=True)
    run_apt = create_apt(work_directory)
    run_apt("apt-get", "download", *SLURM_PACKAGES, *list_required_libraries(run_apt, SLURM_PACKAGES))
    return extract_packages(work_directory)


def compile_shim(work_directory: Path) -> Path:
    compiler = ["cc"] if shutil.which("cc") else [sys.executable, "-m", "ziglang", "cc"]
    command = [*compiler, "-O2", "-shared", "-fPIC", "-o", work_directory / "shim.so", SHIM_SOURCE, "-ldl"]
    subprocess.run(command, capture_output=True, text=True, check=True)
    return work_directory / "shim.so"


def build_once(target: Path, build: Callable[[Path], Path]) -> None:
    """Create `target` atomically and once, even if concurrent runs start or are killed."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            work_directory = target.with_suffix(".work")
            shutil.rmtree(work_directory, ignore_errors=True)
            work_directory.mkdir()
            build(work_directory).rename(target)
            shutil.rmtree(work_directory)


def main() -> None:
    tools = get_reference_tools()
    if not (tools.root.exists() and tools.etcd.exists() and tools.slurm.exists()) and not shutil.which("apt-get"):
        print("Cannot fetch the reference tools: apt-get not found. Tests that need them skip, or fail under CI.")
        return
    try:
        build_once(tools.root, unpack_packages)
        build_once(tools.shim, compile_shim)
        build_once(tools.etcd, unpack_etcd)
        build_once(tools.slurm, unpack_slurm)
    except subprocess.CalledProcessError as error:
        sys.exit(f"Cannot prepare the reference tools: {error.cmd[0]} failed.\n{error.stderr}")


if __name__ == "__main__":
    main()
