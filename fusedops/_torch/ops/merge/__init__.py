"""merge_attention."""
