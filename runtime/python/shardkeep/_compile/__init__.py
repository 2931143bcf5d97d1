"""Runs the graphs of `torch.compile` on sharded weights."""
