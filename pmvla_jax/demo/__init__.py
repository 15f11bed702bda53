"""The whole job in miniature, in the built-in tabletop world."""
