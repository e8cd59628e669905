"""From a convolution's configuration to an executable program."""
