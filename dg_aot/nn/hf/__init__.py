"""All that knows transformers: its layers, its checkpoints and its saving."""
