"""What tasks put on top of an encoder."""
