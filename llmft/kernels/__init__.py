"""Our own operators. A `_triton` file is the GPU's kernel, and is imported only there."""
