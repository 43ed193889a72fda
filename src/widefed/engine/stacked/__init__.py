"""The tuned path: a cohort steps as one stack. docs/architecture.md walks through it."""
