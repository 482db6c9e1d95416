"""Calls on DTensors and across ranks, made of the local operators."""
