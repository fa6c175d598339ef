"""Numba kernels of top-k retrieval. `driprec.runtime.topk` is their entry point."""
