"""Proofs that a model's latents fall into groups of blocks, each simple given the others."""
