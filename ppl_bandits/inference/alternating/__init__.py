"""Gibbs sweeps over the groups of a factorisation, of crossed effects or of a large hierarchy."""
