"""The names and the format version of a run's small files, for readers that need no torch."""

FORMAT_VERSION = 1
CONFIG, STATUS, STARTS, SAMPLES = "config.yaml", "run.json", "starts.jsonl", "samples.jsonl"
