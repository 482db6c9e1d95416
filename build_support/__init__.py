"""Builds the extension module. Used by setup.py and the tests, and not installed."""
