"""What is built on the engine: waiting, listing, upkeep, groups and copying."""
