"""The batched executor, which trains many clients as one stack. docs/architecture.md explains its stages."""
