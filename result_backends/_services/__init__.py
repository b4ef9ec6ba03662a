"""What is built on the engine: waiting, searching, actions, leases, journals and the like."""
