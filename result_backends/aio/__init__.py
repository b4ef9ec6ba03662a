"""asyncio on top of the synchronous stores."""
