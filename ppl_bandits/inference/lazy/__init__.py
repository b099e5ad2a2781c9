"""Methods that follow new rows cheaply, and refit in full only when they have to."""
