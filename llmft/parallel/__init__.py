"""The ranks: how they meet, agree, and share the work."""
