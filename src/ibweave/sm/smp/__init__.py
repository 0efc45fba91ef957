"""Directed-route SMPs: paths, M_Keys, retries, PortInfo and SwitchInfo."""
