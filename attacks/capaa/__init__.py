"""CAPAA (Li et al.), its two ablations, and SPAA (Huang and Ling)."""
