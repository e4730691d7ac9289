"""What a block keeps for backward, and the ways to keep less."""
