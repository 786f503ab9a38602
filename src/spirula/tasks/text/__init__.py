"""Predicting and writing text."""
