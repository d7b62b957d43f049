"""Training steps, and the exchanges between processes that they need."""
