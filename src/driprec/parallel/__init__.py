"""Executors that run independent tasks locally or on a Ray cluster."""
