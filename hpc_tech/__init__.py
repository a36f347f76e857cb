"""Sites and hardware: rules, billing, storage, ranks and devices."""
