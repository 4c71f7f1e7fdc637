"""The training loop, its loss and its saved state."""
