"""Fuzzes the parsers that Nereid has of its own, with atheris: `make fuzz`."""
