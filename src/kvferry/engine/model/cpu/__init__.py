"""Compiled loops for the host."""
