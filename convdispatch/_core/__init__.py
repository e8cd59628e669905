"""What every layer shares: `Problem`, the backend protocol, arrays, partitions and the machine."""
