"""What can go wrong with variational inference."""

from ppl_bandits.rounds import Problem

UNCONVERGED = Problem(
    "SVI stopped before its ELBO converged. Raise num_steps, centre and scale the inputs, or "
    "use NUTS().",
    failed=True,
    code="svi.unconverged",
)
