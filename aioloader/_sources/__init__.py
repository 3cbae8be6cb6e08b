"""Where samples come from: map-style datasets and streams."""
