"""Where an agent keeps its decisions, their rewards and its newest snapshot."""
