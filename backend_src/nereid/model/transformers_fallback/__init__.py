"""Runs an architecture that is no family as transformers' own modules, on our pages."""
