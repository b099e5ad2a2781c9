"""What NumPy does in place of a compiled call, for the models of which enough is proved."""
