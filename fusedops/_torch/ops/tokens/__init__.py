"""cross_entropy and token_logprobs."""
