"""Images in the data, and the processors that turn them into tokens."""
