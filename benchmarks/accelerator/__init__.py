"""Benchmarks and compilation checks for a GPU. They need no network and no data."""
