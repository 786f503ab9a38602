"""Labelling whole sequences."""
