"""What a rank does with `torch.distributed`, as the simulator and the hooks tell it to observers."""
