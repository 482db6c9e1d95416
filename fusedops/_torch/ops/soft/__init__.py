"""cross_entropy against probabilities, and divergence."""
