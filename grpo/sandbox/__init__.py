"""Runs Python programs that a model has written, where they can do no harm."""
