"""What the store holds becomes the next snapshot."""
