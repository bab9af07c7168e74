"""The processes that run tools and environments."""
