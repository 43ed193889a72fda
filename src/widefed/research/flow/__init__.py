"""The experiments of `widefed flow`, on wide networks."""
