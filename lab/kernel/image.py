"""Build the guest's kernel and initramfs in the per-user cache: `python -m lab.kernel.image`.

Debian's kernel is unpacked and never installed. Only QEMU and the build tools are installed, if they are missing.
"""

import hashlib
import lzma
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from lab.reference_tools import CACHE, build_once, create_apt, extract_packages

KERNEL_SERIES = "6.12"  # vhca.c uses this series' verbs interface
KERNEL_METAPACKAGES = (f"linux-image-{KERNEL_SERIES}-amd64", "linux-image-amd64")  # Debian 12, Debian 13
MODULES = ("virtio_pci", "9pnet_virtio", "9p", "overlay", "ib_umad", "ib_ipoib", "rdma_ucm")
PACKAGE_BY_PROGRAM = {
    "qemu-system-x86_64": "qemu-system-x86",
    "depmod": "kmod",
    "gcc": "gcc",
    "make": "make",
    "ip": "iproute2",
    "ping": "iputils-ping",
}
SEARCH_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
MODULE_SOURCE = Path(__file__).with_name("vhca.c")
INIT_SCRIPT = Path(__file__).with_name("init")


@dataclass(frozen=True)
class GuestImage:
    root: Path  # the unpacked kernel packages
    initramfs: Path

    @property
    def kernel(self) -> Path:
        return next(self.root.glob("boot/vmlinuz-*"))

    @property
    def release(self) -> str:
        return self.kernel.name.removeprefix("vmlinuz-")


def get_guest_image() -> GuestImage:
    """Return the image's cache paths, which may not exist yet."""
    series = KERNEL_SERIES.replace(".", "_")
    digest = hashlib.sha256(MODULE_SOURCE.read_bytes() + INIT_SCRIPT.read_bytes() + repr(MODULES).encode())
    return GuestImage(CACHE / f"linux-{series}", CACHE / f"initramfs-{series}-{digest.hexdigest()[:12]}")


def run_command(*command: str | Path, cwd: Path | None = None, input: str = "") -> str:
    environment = os.environ | {"PATH": SEARCH_PATH}
    return subprocess.run(
        command, cwd=cwd, env=environment, input=input, capture_output=True, text=True, check=True
    ).stdout


def install_missing_programs() -> None:
    packages = [name for program, name in PACKAGE_BY_PROGRAM.items() if not shutil.which(program, path=SEARCH_PATH)]
    if packages:
        print(f"Installing {', '.join(packages)}, once.", flush=True)
        apt_get = [*(["sudo"] if os.geteuid() else []), "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
        run_command(*apt_get, "update")
        run_command(*apt_get, "install", "--yes", "--no-install-recommends", *packages)


def unpack_kernel(work_directory: Path) -> Path:
    print(f"Fetching Linux {KERNEL_SERIES}, once.", flush=True)
    run_apt = create_apt(work_directory)
    dependencies = run_apt("apt-cache", "depends", *KERNEL_METAPACKAGES)
    match = re.search(rf"Depends: linux-image-({re.escape(KERNEL_SERIES)}\.\S+)-amd64", dependencies)
    if not match:
        sys.exit(f"apt has no Linux {KERNEL_SERIES} for amd64. The kernel lab needs Debian 12 or 13 on x86-64.")
    version = match[1]
    packages = [f"image-{version}-amd64", f"headers-{version}-amd64", f"headers-{version}-common", f"kbuild-{version}"]
    run_apt("apt-get", "download", "busybox-static", *(f"linux-{name}" for name in packages))
    root = extract_packages(work_directory)
    for directory in ("bin", "lib"):  # Debian 13 has them only under /usr
        if not (root / directory).exists():
            (root / directory).symlink_to(f"usr/{directory}")
    if not (root / "lib/modules").exists():
        (root / "lib/modules").symlink_to("../usr/lib/modules")
    run_command("depmod", "--basedir", root, f"{version}-amd64")
    return root


def compile_module(image: GuestImage, work_directory: Path) -> Path:
    shutil.copy(MODULE_SOURCE, work_directory)
    (work_directory / "Kbuild").write_text("obj-m := vhca.o\n")
    headers = image.root / "usr/src" / f"linux-headers-{image.release}"
    # The Makefile in `headers` only includes the common one, by its installed path.
    makefile = headers.with_name(headers.name.removesuffix("amd64") + "common") / "Makefile"
    variables = [f"KBUILD_OUTPUT={headers}", f"M={work_directory}", "CONFIG_DEBUG_INFO_BTF_MODULES="]
    run_command("make", "--silent", "-C", headers, "-f", makefile, *variables, "modules")
    return work_directory / "vhca.ko"


def build_initramfs(image: GuestImage, work_directory: Path) -> Path:
    print("Building the guest's initramfs, once.", flush=True)
    root = work_directory / "root"
    for directory in ("bin", "modules"):
        (root / directory).mkdir(parents=True)
    options = ["--config", os.devnull, "--dirname", image.root, "--set-version", image.release]
    commands = run_command("modprobe", *options, "--all", "--show-depends", *MODULES)
    modules = [*map(Path, dict.fromkeys(re.findall(r"^insmod (\S+)", commands, re.M)))]
    for load_order, module in enumerate([*modules, compile_module(image, work_directory)]):
        content = lzma.decompress(module.read_bytes()) if module.suffix == ".xz" else module.read_bytes()
        (root / "modules" / f"{load_order:02}-{module.name.removesuffix('.xz')}").write_bytes(content)
    busybox = shutil.copy(image.root / "bin/busybox", root / "bin")
    Path(shutil.copy(INIT_SCRIPT, root)).chmod(0o755)
    names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
    run_command(busybox, "cpio", "-o", "-H", "newc", "-F", work_directory / "initramfs", cwd=root, input=names)
    return work_directory / "initramfs"


def main() -> None:
    if not shutil.which("apt-get"):
        sys.exit("Cannot build the kernel lab: apt-get not found. It needs Debian 12 or 13 on x86-64.")
    image = get_guest_image()
    try:
        install_missing_programs()
        build_once(image.root, unpack_kernel)
        build_once(image.initramfs, partial(build_initramfs, image))
    except subprocess.CalledProcessError as error:
        sys.exit(f"Cannot build the kernel lab: {error.cmd[0]} failed.\n{error.stderr}")


if __name__ == "__main__":
    main()
