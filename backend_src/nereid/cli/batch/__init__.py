"""`nereid generate --input`: a file of prompts in, a file of replies out."""
