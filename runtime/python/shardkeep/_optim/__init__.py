"""Optimizers whose steps and moments are the sidecars'."""
