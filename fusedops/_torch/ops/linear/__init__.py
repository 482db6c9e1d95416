"""linear_cross_entropy and linear_token_logprobs."""
