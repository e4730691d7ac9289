"""The model as Composer trains it: loading, attention, the loss, and the start-up checks."""
