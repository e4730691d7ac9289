"""The work and the contenders of `generation_benchmark.py`."""
