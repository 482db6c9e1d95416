"""The front ends for NumPy, CuPy and other DLPack producers."""
