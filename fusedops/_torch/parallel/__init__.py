"""What local operators exchange with other ranks."""
