"""What nextoken asks of the operating system: memory, container limits, locks, the disk cache and safe writes."""
