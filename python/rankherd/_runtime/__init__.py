"""This package runs a Python driver and its actors, on top of the modules of bindings/."""
