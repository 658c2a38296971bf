"""What makes a model folder a release: its card, its settings for inference, and its upload."""
