"""The training loop's own state, and how a restarted script gets back to its place."""
