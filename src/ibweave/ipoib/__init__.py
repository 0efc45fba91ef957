"""IPoIB in datagram mode (RFC 4391) for the simulated fabric. Real hosts use the kernel's IPoIB driver.

`interface.IpoibInterface` converts between IP packets and datagrams. It does no I/O, so it also runs in virtual
time. `ibweave.emulation` connects it to a TUN device in a network namespace.
"""
