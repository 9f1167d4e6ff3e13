"""Model files: the volume that holds them and the hub that they come from. None is parsed here."""
