"""The rollout viewer: a page that opens from disk, with a run's samples in files that it loads as it needs them."""
