"""Runs the head of TRL's trainers on fusedops."""
