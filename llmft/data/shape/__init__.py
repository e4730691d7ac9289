"""Records to rows: text, a prompt and its answer, a chat, or tokens."""
