"""Converters from public formats to shards."""
