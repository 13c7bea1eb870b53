"""Image metrics. Each takes frames and references, N x 3 x H x W from 0 to 1, and returns one value an image."""
