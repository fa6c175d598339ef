"""The HTTP API and its explorer page."""
