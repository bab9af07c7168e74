"""What a recipe comes to on given hardware: memory, placement and the order of steps."""
