"""A vision transformer's layers in 8-bit integers. Only `microkernel` depends on the instruction set."""
