"""Records what a rank does during `shardkeep.profile`."""
