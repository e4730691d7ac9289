"""The parts of `scripts/benchmark.py`: the work, and a file for each tool that does it."""
