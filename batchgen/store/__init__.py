"""The output folder, and the storage under it and under the input."""
