"""The emulation of a flash attention kernel."""
