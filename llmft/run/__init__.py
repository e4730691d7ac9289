"""A run's folder: what it holds, and where a job that finds it starts."""
