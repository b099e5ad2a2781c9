"""What can go wrong with a Laplace approximation."""

from ppl_bandits.rounds import Problem

UNCONVERGED = Problem(
    "Laplace did not converge to a mode, so it kept its previous posterior. A centred hierarchy "
    "has no mode: write it non-centred and use NUTS(). Otherwise raise max_steps.",
    failed=True,
    code="laplace.unconverged",
)
NO_STEP = Problem(
    "Online Laplace found no mode for a batch of rows, and left them out. Rescale huge inputs or "
    "rewards, or raise max_steps.",
    failed=True,
    code="laplace.no_step",
    lasting=True,
)
INDEFINITE = Problem(
    "Laplace stopped where the posterior's curvature is flat or not positive, so it kept its "
    "previous posterior. Give every latent a proper prior, or use NUTS().",
    failed=True,
    code="laplace.indefinite",
)
NOT_GAUSSIAN = Problem(
    "One standard deviation from its mode, the posterior is far from Laplace's Gaussian, as is "
    "usual in a hierarchy, and wherever few rows leave a latent skewed. Use NUTS().",
    failed=True,
    code="laplace.not_gaussian",
)
CORRELATED = Problem(
    "Diagonal Laplace ignores the correlations between latents, and here they matter: the standard "
    "deviation of a row's linear predictor is off by a factor of over 1.25. Use Auto() or "
    "Laplace(), with no more than 4,096 latents that are tied together.",
    code="laplace.correlated",
)
