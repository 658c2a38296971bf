"""LoRA: adapters out of training checkpoints, and merged into their base."""
