"""Runs a plan's phases. Starting, resuming, extending and computing elsewhere all run the tasks that are missing."""
