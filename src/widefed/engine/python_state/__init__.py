"""Finding the state that a model keeps in Python, outside its parameters and buffers."""
