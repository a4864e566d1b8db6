"""Reads and writes quantised checkpoints. Nothing here knows dg_aot's layers."""
