"""Front ends: each turns a model into the ge dialect."""
