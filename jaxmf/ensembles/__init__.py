"""Averages over disorder."""

from jaxmf.ensembles.average import Average, disorder_average

__all__ = ["Average", "disorder_average"]
