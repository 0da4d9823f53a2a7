"""Finding the fastest settings by measuring them."""
