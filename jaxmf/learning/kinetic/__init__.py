"""Learning the directed couplings of a kinetic Ising model from a recording."""
