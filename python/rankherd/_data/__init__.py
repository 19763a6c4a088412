"""These modules read datasets, and turn their rows into tokenized prompts."""
