"""From a microbatch to predictions, on the fast paths that have passed their checks."""
