"""The devices: CPU threads, CUDA, and a simulated GPU."""
