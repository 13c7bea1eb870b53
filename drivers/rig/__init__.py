"""A rig: the three devices that a rig file names, opened together and closed safely."""
