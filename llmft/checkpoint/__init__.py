"""What a run stores: its folder, its checkpoints and its export, on a file system or in an object store."""
