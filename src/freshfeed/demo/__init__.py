"""The demo: a simulated audience, and the private system that it talks to."""
