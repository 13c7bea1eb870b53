"""RFCoA (Wang et al.): replaces an image's predictive features with the robust features of a target class."""
