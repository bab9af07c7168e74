"""From scored rollouts to the loss and the metrics."""
