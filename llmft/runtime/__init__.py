"""What every process needs: errors, output without secrets, signals, and temporary folders."""
