"""The kernel lab: Linux's InfiniBand stack in QEMU, with the simulator as its firmware and fabric."""
