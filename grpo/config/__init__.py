"""Recipes and suites: their settings, their files, and the user's code that they name."""
