"""Training of DRIP and its ablations."""
