"""What a run needs of memory: the estimate, the budget that fits, and the settings that help."""
