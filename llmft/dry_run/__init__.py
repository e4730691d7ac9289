"""What `llmft inspect` and `llmft plan` work out without weights."""
