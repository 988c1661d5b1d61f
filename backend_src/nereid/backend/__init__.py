"""The Triton models. Each model.py in the repository imports one class from here."""
