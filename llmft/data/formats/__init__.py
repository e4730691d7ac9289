"""A reader for each kind of file. Each yields records with their places, and leaves values as they were written."""
