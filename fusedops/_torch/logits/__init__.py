"""What the tokens and linear families share."""
