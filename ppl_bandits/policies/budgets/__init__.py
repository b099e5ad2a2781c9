"""Thompson sampling within a limit on the mean cost of a decision."""
