"""This package holds the parts of rankherd that must be Python. None of them imports torch."""
