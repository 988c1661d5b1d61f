"""Stands in for Intel's bridge, with only the names and signatures that it documents."""
