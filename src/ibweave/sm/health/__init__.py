"""Quarantine, link dampening and link alarms."""
