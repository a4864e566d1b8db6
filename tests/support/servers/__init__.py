"""Checkpoints for vLLM and SGLang, and the scripts that tests run inside them."""
