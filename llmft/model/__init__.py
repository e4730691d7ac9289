"""The transformers model: loaded, adapted, checked and run."""
