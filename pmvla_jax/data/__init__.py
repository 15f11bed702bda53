"""Readers, shards, statistics, mixing and packing."""
