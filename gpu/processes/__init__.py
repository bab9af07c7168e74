"""What every child process gets: its variables, its supervisor and its allocator's settings."""
