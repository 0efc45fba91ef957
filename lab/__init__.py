"""Black-box measurement of any SM with third-party tools. Shared by the tests and the benchmarks."""
