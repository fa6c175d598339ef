"""Methods and their registry."""
