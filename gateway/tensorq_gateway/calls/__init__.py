"""What every protocol's calls share: the token, the limits, the metrics, and the way to Redis."""
