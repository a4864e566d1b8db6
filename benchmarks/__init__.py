"""The benchmarks. `python -m benchmarks --help` lists them; docs/performance.md has the method."""
