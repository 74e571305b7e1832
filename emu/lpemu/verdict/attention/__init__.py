"""What the judge expects of attention."""

from lpemu.verdict.attention.expectation import expect

__all__ = ["expect"]
