"""This package turns the settings of other frameworks into a job file."""
