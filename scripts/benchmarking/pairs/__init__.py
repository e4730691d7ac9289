"""The works and the contenders of `preference_benchmark.py`."""
