"""The functions that `import raycap` offers for running a job and using its results."""
