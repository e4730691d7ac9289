"""From a hub name or a folder to a config and weights."""
