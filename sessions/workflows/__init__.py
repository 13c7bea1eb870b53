"""The operations that the API and the command line offer, one a module."""
