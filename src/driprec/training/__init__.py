"""The training loop, losses and negative sampling."""
