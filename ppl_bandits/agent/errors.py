"""The errors of a call that are no fault of its caller."""


class StoreError(OSError):
    """An agent's database cannot be used just now. Nothing that was acknowledged is lost.

    The call has stored nothing, unless the message says that this is not known.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> agent = pb.Agent(pb.Thompson(pb.models.bernoulli), arms=["red", "green"])
    >>> decision = agent.choose()
    >>> try:
    ...     agent.observe(decision.id, 1)
    ... except pb.StoreError:
    ...     print("Send it again later. A reward that is sent twice counts once.")
    """


class OutdatedError(Exception):
    """Another process or thread got there first, and nothing was changed. Start again."""


class UnavailableError(ValueError):
    """An agent refuses calls for now, however right they are. The message says what will end that.

    Another worker has switched the policy, or `max_pending` decisions are open.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> agent = pb.Agent(pb.Uniform(), arms=["red", "green"], max_pending=1)
    >>> first = agent.choose()
    >>> try:
    ...     agent.choose()
    ... except pb.UnavailableError:
    ...     print("Serve the fallback.")
    Serve the fallback.
    """


class SwitchedError(UnavailableError):
    """Another process has given the experiment a policy that this one does not have."""
