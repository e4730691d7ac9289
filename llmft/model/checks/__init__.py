"""Start-up checks: each fast path is tried on the loaded model, and used only if it gives the model's own result."""

from llmft.model.checks.choose import FastPaths, choose_fast_paths

__all__ = ["FastPaths", "choose_fast_paths"]
