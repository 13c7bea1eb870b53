"""Device protocols, real drivers, the rig that combines them, the mock bench and wire-level emulators."""
