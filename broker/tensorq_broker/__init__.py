"""All that knows Redis or the wire. Internal: the public interface is the `tensorq` package."""
