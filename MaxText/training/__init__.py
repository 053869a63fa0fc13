"""The objective, the update, and the loop around them."""
