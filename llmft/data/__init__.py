"""From files to rows, examples, steps and microbatches, with a file for each arrow."""
