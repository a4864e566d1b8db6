"""Quantises a checkpoint from file to file, without loading its model."""
