"""Data that is read while training runs: MDS shards, and mixtures of several sources."""
