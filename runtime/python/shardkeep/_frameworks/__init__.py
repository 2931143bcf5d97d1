"""What the adapters for transformers, Accelerate and Lightning share."""
