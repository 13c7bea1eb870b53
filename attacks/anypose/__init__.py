"""anypose: one pattern for every pose and victim, within a budget of ΔE."""
