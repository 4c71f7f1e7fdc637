"""Memory and time estimates, and tensor placement."""
