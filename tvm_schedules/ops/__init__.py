"""Target-independent descriptions of the operators."""
