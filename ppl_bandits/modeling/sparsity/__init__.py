"""Proofs that a model with very many latents ties each to few others."""
