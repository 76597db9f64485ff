"""The fault campaign: migrations that are not idempotent, run under faults and then checked."""
