"""The one gate for users' data. Its rule: convert without loss, or refuse."""
