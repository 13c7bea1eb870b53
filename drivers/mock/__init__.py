"""A simulated bench: a ray-traced scene behind the three device protocols."""
