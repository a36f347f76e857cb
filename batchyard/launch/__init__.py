"""From overrides to running ranks: `compose`, `plan`, `control` and `job`, in that order."""
