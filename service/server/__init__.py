"""The server process and its HTTP protocol."""
