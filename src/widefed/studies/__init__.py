"""Many runs and a conclusion."""
