"""What an agent tells about itself: summaries, whether to stop, its posterior, health and log."""
