"""What each budget would have earned on the occasions of a log."""
