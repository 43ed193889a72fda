"""The command line: it parses, calls the API and prints. PyTorch loads only once a command runs."""
