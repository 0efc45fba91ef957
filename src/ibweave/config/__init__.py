"""Parses opensm.conf and the partition, QoS and routing files into an immutable Configuration."""
