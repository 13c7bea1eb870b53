"""least-light: the faintest pattern that fools one victim at a given fraction of the poses."""
