"""Plans a run for given hardware: memory, placement and the order of steps."""
