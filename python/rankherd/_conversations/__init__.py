"""This package is the conversation host, which turns messages into tokens and back."""
