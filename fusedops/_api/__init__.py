"""The public signatures, which choose a front end."""
