"""What the losses and prediction share: linear layers, loops over tiles, and meshes."""
