"""Inference: the model file, scorers, top-k retrieval and explanations."""
