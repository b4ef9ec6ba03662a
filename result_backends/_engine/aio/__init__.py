"""Running the engine's requests for an event loop."""
