"""`llmft report`: what runs have recorded, as one HTML page that needs nothing else."""
