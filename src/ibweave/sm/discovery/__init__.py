"""Discovery, sweeps and traps."""
