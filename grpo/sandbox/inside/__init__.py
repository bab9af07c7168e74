"""The code that runs inside a sandbox. It can import nothing else of grpoflow, and must start quickly."""
