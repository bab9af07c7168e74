"""The worker processes, and the flow's way of calling them."""
