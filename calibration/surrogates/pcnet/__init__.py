"""PCNet (Huang and Ling, SPAA): WarpingNet for geometry, then ShadingNet for photometry."""
