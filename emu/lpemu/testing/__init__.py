"""Fuzz any kernel against the emulator: Hypothesis strategies, a decorator for pytest, and the loop behind it."""

from lpemu.base.exports import export_stub

# pytest loads the plugin in every run, also where Hypothesis is not installed.
export_stub(__name__)
