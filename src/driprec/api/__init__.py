"""The public `fit` and `Model`. Inputs are parsed and ids are translated here."""
