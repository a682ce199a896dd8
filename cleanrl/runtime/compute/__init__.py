"""How the arithmetic is carried out: the device, precision, compilation and the optimisers."""
