"""The parts of rankherd that the ecosystem defines in Python. Nothing here imports torch."""
