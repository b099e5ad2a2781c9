"""The step "stay sparse": thousands of Gaussian latents, in a sparse Cholesky factor."""
