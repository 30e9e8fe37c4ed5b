"""The problems that the benchmarks run, with their references."""
