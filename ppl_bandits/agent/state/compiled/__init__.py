"""A prepared policy's work for a live agent, compiled one call at a time.

Each call takes the form, the policy, any fixed options, a state, and words. Most words start with
`COUNTERS`. A call that returns bits also returns the `CheckFlags` that say what they mean.
"""
