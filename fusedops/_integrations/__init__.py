"""What puts the operators into other libraries' code."""
