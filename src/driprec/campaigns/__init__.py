"""Adoption paths, audiences, campaign plans, measurement and uplift. These modules never read a table."""
