"""Everything on disk: the run folder, its journal and checkpoints, and Hugging Face trees."""
