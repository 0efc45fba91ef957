"""Route computation, verification and LFT write ordering. No I/O."""
