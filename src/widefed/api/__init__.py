"""The functions that `import widefed` offers. The commands call the same ones."""
