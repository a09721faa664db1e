"""Simulation studies and power."""
