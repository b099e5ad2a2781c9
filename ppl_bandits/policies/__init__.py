"""Ways to choose arms."""
