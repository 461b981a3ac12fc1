"""One file per `quant_method`: reading its config, and writing one that describes modules."""
