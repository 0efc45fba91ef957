"""The SM state machine and the other SMs of the subnet (IBA 14.4.1)."""
