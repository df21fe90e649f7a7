"""From served pages and events to samples, and from samples to models."""
