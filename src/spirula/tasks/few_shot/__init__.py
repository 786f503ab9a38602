"""Telling new classes apart from a few examples."""
