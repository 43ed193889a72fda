"""The command line: parse, call, print. PyTorch loads only once a command runs."""
