"""The ranks of a job, and the sharding of a model over them."""
