"""Makes a larger model that computes the same function as a smaller one."""
