"""What is known of each distribution, in one record."""
