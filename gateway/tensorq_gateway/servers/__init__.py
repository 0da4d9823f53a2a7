"""The two servers. They carry bytes and errors, and know nothing of tensors."""
