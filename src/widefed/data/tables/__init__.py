"""Tables as people save them: finding the cells, reading what they hold, and encoding that for a model."""
