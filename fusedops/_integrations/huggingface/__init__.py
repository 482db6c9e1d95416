"""The patch of a causal language model."""
