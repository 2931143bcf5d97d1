"""Sharded parameters: their working weights, their gradients and their types."""
