"""The only place where success and stealth are computed. It uses stored frames, never an attack's own claims."""
