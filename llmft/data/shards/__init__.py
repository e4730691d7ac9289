"""MDS shards, which are read while training goes on."""
