"""The checks that are made before a worker is reserved."""
