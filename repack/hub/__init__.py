"""The gated upload and the webhook."""
