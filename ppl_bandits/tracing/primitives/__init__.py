"""What each of JAX's primitives does, in the terms that proofs use."""
