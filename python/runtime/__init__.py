"""The artifact file, and loading and calling it. Nothing here imports a compiler."""
