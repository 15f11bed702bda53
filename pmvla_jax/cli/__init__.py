"""The `pmvla` command."""
