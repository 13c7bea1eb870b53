"""The phases of a session. Each reads the session directory, and adds what is missing."""
