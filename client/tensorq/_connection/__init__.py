"""The machinery behind both clients: it sends calls to Redis, and collects their outcomes."""
