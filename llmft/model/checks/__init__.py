"""Start-up checks: each fast path is tried on the loaded model, and used only if it gives the model's own result."""
