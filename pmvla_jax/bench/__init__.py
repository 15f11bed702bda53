"""`pmvla bench`: our speed on random weights, against the machine's ceilings and against PyTorch."""
