"""What every operator needs of PyTorch."""
