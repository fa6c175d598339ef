"""Memory checks, progress bars and text escaping."""
