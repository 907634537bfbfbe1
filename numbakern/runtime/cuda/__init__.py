"""The `cuda` back end, on the driver API. Importing it loads `cuda.bindings`, but starts nothing."""
