"""Readers, partitions and the one container that holds every client's rows."""
