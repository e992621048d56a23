"""Cutting a transformers model into its ends, its spans and their shards."""
