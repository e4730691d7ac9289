"""From files to each step's samples. A row goes read, shape, tokenize, store."""
