"""The operators on local tensors, by family. No family imports another."""
