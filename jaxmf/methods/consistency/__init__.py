"""Expectation consistency (Opper and Winther 2005), on single spins or on a tree."""

from jaxmf.methods.consistency.adaptive_tap import AdaptiveTAP
from jaxmf.methods.consistency.tree_ec import TreeEC

__all__ = ["AdaptiveTAP", "TreeEC"]
