"""Gets and Sets of PortInfo and SwitchInfo, whose replies update the fabric state."""
