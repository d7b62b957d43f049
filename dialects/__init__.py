"""The three levels of IR: `ge`, then `kernel`, then `task`."""
