"""What is made by running a model's function again: other models, draws, and rows for totals."""
