"""One job of a run: its flags, device, processes, signals, seeds, folder and console."""
