"""One run on several processes, through torchrun or Ray."""
