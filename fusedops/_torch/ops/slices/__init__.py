"""logsumexp, softmax and log_softmax."""
